"""Tasks from a dataset on the Hugging Face Hub, named as `hf:OWNER/NAME[@REVISION][:SPLIT]`."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from evomesh.core.errors import Invalid, Unavailable, located
from evomesh.core.extras import require_extra
from evomesh.core.settings import load_settings
from evomesh.core.tasks import Split
from evomesh.core.text import shorten
from evomesh.data.splits import split_named
from evomesh.data.task_files.columns import quoted
from evomesh.data.task_files.frames import as_json_lines
from evomesh.data.task_files.sources import Source

PREFIX = "hf:"
_NAME = re.compile(r"hf:(?://datasets/)?(?P<name>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>[^:]+))?(?::(?P<split>.+))?")


def name_in(address: str) -> str:
    return str(_parse(address)["name"])


def load_sources(
    address: str, subset: str | None, split: Split | None, replaced: Collection[Split | None]
) -> tuple[list[Source], list[str]]:
    """A source for each split, and notes. `split` is what the dataset is given for, as with --test-file."""
    parts = _parse(address)
    with located(address):
        loaded = _load(parts["name"], subset, parts["revision"], parts["split"])
        if parts["split"]:
            return [Source(as_json_lines(loaded), address, split)], []
        return sources_of(loaded, address, split, replaced)


def sources_of(
    splits: Mapping[str, Any], name: str, only: Split | None, replaced: Collection[Split | None]
) -> tuple[list[Source], list[str]]:
    """Each split of a dataset keeps its role, so that the scores can be compared with published ones.

    `replaced` are the splits for which the user has given other tasks.
    """
    notes = []
    roles = {}
    for split, rows in splits.items():
        role = split_named(split)
        if _has_hidden_labels(rows):
            notes.append(f"The split {split!r} has no labels, so it is left out.")
        elif role and role in replaced and not only and len(splits) > 1:
            notes.append(f"The split {split!r} is left out, since you have given other tasks for that.")
        elif role or len(splits) == 1:
            roles[split] = role
        else:
            notes.append(f"The split {split!r} is not for training, validation or a test, so it is left out.")

    if len(roles) == 1 and (only or "train" not in roles.values()):
        roles = dict.fromkeys(roles, only)
        if not only and any(map(split_named, roles)):
            notes.append(f"The only split, {quoted(roles)}, is split again. Scores are not those of the whole.")
    elif only:
        roles = {split: role for split, role in roles.items() if role == only}
    elif "test" not in (*roles.values(), *replaced) and "validation" in roles.values():
        roles = {split: "test" if role == "validation" else role for split, role in roles.items()}
        notes.append("There is no test split with labels, so the validation split is the test.")
    taken = list(roles.values())
    if not taken or len(set(taken)) < len(taken) or (len(taken) > 1 and "train" not in taken):
        raise Invalid(
            f"Its splits are {quoted(splits)}. Name those to use, as in --tasks {name}:SPLIT --test-file {name}:SPLIT."
        )
    ordered = sorted(roles, key=lambda split: roles[split] != "train")
    sources = [
        Source(as_json_lines(splits[split]), f"{name}:{split}", None if roles[split] == "train" else roles[split])
        for split in ordered
    ]
    return sources, notes


def _has_hidden_labels(rows: Any) -> bool:
    features = getattr(rows, "features", None) or {}
    labels = [name for name, feature in features.items() if hasattr(feature, "int2str")]
    return hasattr(rows, "unique") and any(set(rows.unique(name)) <= {-1, None} for name in labels)


def _parse(address: str) -> dict[str, Any]:
    match = _NAME.fullmatch(address)
    if not match:
        raise Invalid(f"{shorten(address, 100)}: name a dataset as hf:OWNER/NAME, or one split as hf:OWNER/NAME:SPLIT.")
    return match.groupdict()


def _load(name: str, subset: str | None, revision: str | None, split: str | None) -> Any:
    require_extra("datasets", extra="datasets", purpose="A dataset on the Hub")
    import datasets  # it is optional, and slow to import
    from datasets.exceptions import DatasetNotFoundError

    if Path(name).exists():  # the library would read that in its place
        raise Invalid(f"A local folder is also named {name}. Run the command from another folder.")
    token = load_settings().hf_token
    try:
        return datasets.load_dataset(
            name, subset, split=split, revision=revision, token=token.get_secret_value() if token else None
        )
    except ConnectionError as error:
        raise Unavailable(f"The Hugging Face Hub can't be reached, and {name} is not in the cache.") from error
    except Exception as error:  # the library raises many kinds
        message = " ".join(str(error.__cause__ or error).split())
        if message.startswith("Config name is missing"):
            raise Invalid(
                f"Choose one of its subsets with --subset: {message.partition('configs: ')[2].partition(']')[0]}]"
            ) from error
        advice = " A private or gated dataset needs HF_TOKEN." if isinstance(error, DatasetNotFoundError) else ""
        raise Invalid(f"It can't be loaded. {shorten(message, 500)}{advice}") from error
