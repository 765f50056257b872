"""Finding a base model's files. A model that can't be trained here is refused before its weights are downloaded."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2
import yaml
from huggingface_hub import HfApi, constants, hf_hub_download, metadata_load, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
)
from transformers import PreTrainedConfig

from evomesh.core.errors import Invalid, NotFound, Unavailable
from evomesh.core.run_config import RunConfig
from evomesh.model import checks, hardware, memory
from evomesh.model.exports.folder import PROCESSOR_FILES

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LARGE_MODEL = "Qwen/Qwen3-8B"
_LARGE_MODEL_SIZE = memory.ModelSize(parameters=8_200_000_000, linear=6_950_000_000)

_METADATA_FILES = (
    "README.md",
    "config.json",
    "generation_config.json",
    checks.WEIGHTS_INDEX,
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
    *PROCESSOR_FILES,
)


class ModelGated(Invalid):
    """This worker's token may not read the model. Another worker's might."""


@dataclass(frozen=True)
class BaseModelFiles:
    name: str
    folder: Path
    revision: str | None = None  # the Hub's commit; a local model has none

    def licence(self) -> dict[str, str]:
        """The licence fields of the model's card, if it has a readable card."""
        try:
            metadata = metadata_load(self.folder / "README.md") or {}
        except (OSError, ValueError, yaml.YAMLError):
            return {}
        keys = ("license", "license_name", "license_link")
        fields = {key: metadata[key] for key in keys if isinstance(metadata.get(key), str)}
        link = fields.pop("license_link", "")
        if link and "://" not in link and self.revision:  # a file in the model's repository
            link = f"https://huggingface.co/{self.name}/blob/{self.revision}/{link}"
        if link.startswith("https://"):
            fields["license_link"] = link
        return fields


def default_model() -> str:
    if hardware.on_gpu() and memory.required_bytes(_LARGE_MODEL_SIZE, RunConfig()) <= hardware.free_memory():
        return _LARGE_MODEL
    return SMALL_MODEL


def fetch_base_model(
    name: str,
    revision: str | None,
    config: RunConfig,
    aliases: Mapping[str, Path],
    token: str | None,
    check_cancelled: Callable[[], None],
    *,
    weights: bool = True,
) -> BaseModelFiles:
    """Find a model under the operator's aliases or on the Hub. A name is never taken for a path."""
    if name in aliases:
        return _checked(BaseModelFiles(name, aliases[name]), config)
    try:
        return _download(name, revision, config, token, check_cancelled, weights)
    except HFValidationError as error:
        raise NotFound(f"{name!r} is neither a model's name on the Hugging Face Hub nor an alias: {error}") from error
    except GatedRepoError as error:
        raise ModelGated(f"The model {name!r} is gated. Accept its terms on the Hub, and set HF_TOKEN.") from error
    except HfHubHTTPError as error:
        if error.response.status_code not in (401, 403, 404):
            return _from_cache(name, revision, config)
        model = f"{name!r} at the commit {revision}" if revision else repr(name)
        raise NotFound(
            f"The Hugging Face Hub has no model {model} that we may read (HTTP {error.response.status_code}). Check "
            "the spelling. A private model needs HF_TOKEN, and a local one an alias in EVOMESH_MODEL_ALIASES."
        ) from error
    except (OfflineModeIsEnabled, LocalEntryNotFoundError, httpx2.TransportError) as error:
        if isinstance(error.__cause__, HfHubHTTPError) and error.__cause__.response.status_code == 403:
            raise ModelGated(
                f"HF_TOKEN may not read the files of {name!r}. If the model is gated, a fine-grained token needs the "
                "permission to read public gated repositories."
            ) from error
        return _from_cache(name, revision, config)


def _download(
    name: str,
    revision: str | None,
    config: RunConfig,
    token: str | None,
    check_cancelled: Callable[[], None],
    weights: bool,
) -> BaseModelFiles:
    info = HfApi(token=token).model_info(name, revision=revision, timeout=20)
    files = [sibling.rfilename for sibling in info.siblings or []]
    _require_files(name, files)

    def fetch(file: str) -> Path:
        check_cancelled()
        return Path(hf_hub_download(name, file, revision=info.sha, token=token))

    # Downloading by branch records the branch's commit in the cache, by which an offline worker finds the files.
    hf_hub_download(name, "config.json", revision=revision, token=token)
    folder = fetch("config.json").parent
    checks.require_trainable(name, folder, config, SMALL_MODEL)
    for file in files:
        if file in _METADATA_FILES:
            fetch(file)
    checks.require_whole_weights(name, folder, files)
    checks.require_tokenizer(name, folder)
    checks.require_exportable(name, folder, config)
    if weights:
        for file in filter(_is_weights, files):
            fetch(file)
    return BaseModelFiles(name, folder, info.sha)


def _from_cache(name: str, revision: str | None, config: RunConfig) -> BaseModelFiles:
    with suppress(LocalEntryNotFoundError):
        folder = Path(snapshot_download(name, revision=revision, allow_patterns="config.json", local_files_only=True))
        if _has_all_weights(folder):
            return _checked(BaseModelFiles(name, folder, folder.name), config)
    error_type = NotFound if constants.HF_HUB_OFFLINE else Unavailable  # only an outage is worth a retry
    raise error_type(
        f"The model {name!r} is not in this worker's cache, and the Hugging Face Hub can't be reached. Check the "
        "name, the network and HF_HUB_OFFLINE, or give a local copy an alias in EVOMESH_MODEL_ALIASES."
    )


def _has_all_weights(folder: Path) -> bool:
    """A download that was cut short lacks weights, which come last."""
    return all((folder / file).exists() for file in checks.weight_files(folder))


def _checked(model: BaseModelFiles, config: RunConfig) -> BaseModelFiles:
    if not model.folder.is_dir():
        raise NotFound(f"The alias {model.name!r} names no folder on this worker. Check EVOMESH_MODEL_ALIASES.")
    files = [file.name for file in model.folder.iterdir()]
    _require_files(model.name, files)
    checks.require_trainable(model.name, model.folder, config, SMALL_MODEL)
    checks.require_whole_weights(model.name, model.folder, files)
    checks.require_tokenizer(model.name, model.folder)
    checks.require_exportable(model.name, model.folder, config)
    return model


def _is_weights(file: str) -> bool:
    return file.startswith("model") and file.endswith(".safetensors") and "/" not in file


def _require_files(name: str, files: list[str]) -> None:
    if "config.json" not in files or not any(map(_is_weights, files)):
        raise Invalid(
            f"The model {name!r} lacks config.json or weights as safetensors. Name a whole transformers model, not an "
            "adapter, a GGUF file or a pickle."
        )


def context_limit(model_config: PreTrainedConfig) -> int | None:
    """A model that also takes images or sound has it in the config of its text model."""
    return getattr(model_config.get_text_config(), "max_position_embeddings", None)
