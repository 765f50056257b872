"""Adding to a full model's folder what vLLM and Ollama need, and transformers 5 does not save."""

import json
import shutil
from pathlib import Path
from typing import Any

SENTENCEPIECE_FILE = "tokenizer.model"  # without it, Ollama takes any tokenizer for byte-level BPE
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")  # vLLM loads them for a model with a tower


def complete_folder(folder: Path, base_folder: Path) -> None:
    """transformers 5 reads the additions too, and finds the same values in them."""
    config_file = folder / "config.json"
    config = json.loads(config_file.read_text())
    text_config = config.get("text_config") or config
    text_config |= _older_rope_fields(text_config)
    config_file.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")

    processor_files = PROCESSOR_FILES if "vision_config" in config else ()
    for name in (SENTENCEPIECE_FILE, *processor_files):
        if (base_folder / name).exists():
            shutil.copyfile(base_folder / name, folder / name)


def _older_rope_fields(text_config: dict[str, Any]) -> dict[str, Any]:
    """A runtime that does not know `rope_parameters` takes a default for each of these, without a warning."""
    rope = text_config.get("rope_parameters") or {}
    fields = {}
    if text_config.get("model_type") == "gemma3_text":
        fields["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    if "rope_theta" not in rope:
        return {}
    fields["rope_theta"] = rope["rope_theta"]
    if rope["rope_type"] != "default":
        fields["rope_scaling"] = dict(rope)
    if rope["rope_type"] == "linear":  # Ollama looks for this one under the key's older name
        fields["rope_scaling"]["type"] = "linear"
    return fields
