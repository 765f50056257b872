"""Choosing the trajectories to export. The database gets short questions, so that it stays free for other work."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from pydantic import Field
from sqlalchemy import ColumnElement, FromClause, Select, exists, func, select

from evomesh.core.batching import batched
from evomesh.core.errors import Damaged, NotFound
from evomesh.core.tasks import Split
from evomesh.core.validation import StrictModel
from evomesh.data.trajectories.export_forms import Form, Format, encode, rows_in
from evomesh.infra.storage.episodes import verify_shard
from rl_coordinator.tables import trajectories
from rl_coordinator.trajectories.catalog import ENTRIES, Entry, TrajectoryCatalog, damage_in_words

_STRIDE = 2000
_NONE_FOUND = {
    "rows": "No trajectory matches.",
    "sft": "No trajectory matches. The sft form takes episodes with a reply that did not fail.",
    "dpo": "No pair matches. The dpo form needs episodes with one prompt, other replies and other rewards.",
}


class Export(StrictModel):
    form: Form = "rows"
    format: Format = "jsonl"
    run_id: str | None = None
    split: Split | None = Field(default=None, description="For sft and dpo, train unless given.")
    min_reward: float | None = None
    max_reward: float | None = None
    raw: bool = Field(default=False, description="Leave secrets in.")
    skip_damaged: bool = Field(default=False, description="Leave out what lies in damaged files.")


def export(catalogue: TrajectoryCatalog, request: Export) -> Iterator[bytes]:
    """Raises here, and not in mid-stream, when there is nothing to export."""
    catalogue.catch_up()
    damaged = _damaged_shards(catalogue, request)
    entries: Iterator[Entry]
    if request.form == "dpo":
        pairs = batched(_pairs(catalogue, request), 2)
        entries = chain.from_iterable(pair for pair in pairs if damaged.isdisjoint(entry.shard for entry in pair))
    else:
        found = scan(catalogue, ENTRIES.where(*_conditions(trajectories, request)), request.run_id)
        entries = (entry for entry in found if entry.shard not in damaged)
    rows = rows_in(request.form, (trajectory for _, trajectory in catalogue.load(entries, raw=request.raw)))
    if (first := next(rows, None)) is None:
        raise NotFound(_NONE_FOUND[request.form])
    return encode(chain([first], rows), request.form, request.format)


def _damaged_shards(catalogue: TrajectoryCatalog, request: Export) -> set[str]:
    """Checked before the first byte goes out, since a stream that breaks off can't say why."""
    query = select(trajectories.c.shard, trajectories.c.run_id).where(*_conditions(trajectories, request))
    owners = {entry.shard: entry.run_id for entry in scan(catalogue, query, request.run_id) if entry.shard}
    damaged = set()
    for key, run_id in owners.items():
        try:
            verify_shard(catalogue.artifacts, key)
        except (Damaged, FileNotFoundError) as error:
            if not request.skip_damaged:
                cure = "To export the rest, set skip_damaged (--skip-damaged)."
                raise Damaged(f"{damage_in_words(run_id, key)} {cure}") from error
            damaged.add(key)
    return damaged


def scan(catalogue: TrajectoryCatalog, query: Select[*tuple[Any, ...]], run_id: str | None) -> Iterator[Entry]:
    """Oldest first, up to what is there now."""
    number, within = trajectories.c.number, [trajectories.c.run_id == run_id] if run_id else []
    first, last = (catalogue.entries(select(end(number)).where(*within))[0][0] or 0 for end in (func.min, func.max))
    for start in range(first, last + 1, _STRIDE):
        stride = number.between(start, min(start + _STRIDE - 1, last))
        yield from catalogue.entries(query.where(stride, *within).order_by(number))


def _conditions(table: FromClause, request: Export) -> Iterator[ColumnElement[bool]]:
    split = request.split or (None if request.form == "rows" else "train")
    if split:
        yield table.c.split == split
    if split == "train":
        yield ~held_out(table)
    if request.min_reward is not None:
        yield table.c.reward >= request.min_reward
    if request.max_reward is not None:
        yield table.c.reward <= request.max_reward
    if request.form != "rows":
        yield table.c.usable
    if request.form == "sft" and request.min_reward is None and request.max_reward is None:
        yield table.c.success.is_not(False)
        # In a run of ours that has no success rate, any reward will do.
        yield table.c.success.is_not(None) | (table.c.reward > 0) | table.c.shard.not_like("runs/%")


def held_out(table: FromClause) -> ColumnElement[bool]:
    """Whether any episode with this prompt is: a copy that lost its label on the way is held out all the same."""
    other = trajectories.alias()
    return exists().where(other.c.prompt == table.c.prompt, other.c.split.in_(("validation", "test"))).correlate(table)


def _pairs(catalogue: TrajectoryCatalog, request: Export) -> Iterator[Entry]:
    """The best and then the worst of each group."""

    def extreme(*, best: bool) -> ColumnElement[Any]:
        other = trajectories.alias()
        group = other.c.siblings == trajectories.c.siblings, other.c.reward.is_not(None), *_conditions(other, request)
        order = (column.desc() if best else column for column in (other.c.reward, other.c.number))
        return select(other.c.number).where(*group).order_by(*order).limit(1).correlate(trajectories).scalar_subquery()

    # The filters come first, so that a large group which they rule out is not searched for each of its rows.
    leaders = ENTRIES.where(*_conditions(trajectories, request), trajectories.c.number == extreme(best=True))
    leaders = leaders.add_columns(extreme(best=False).label("worst"))
    for page in batched(scan(catalogue, leaders, request.run_id), 500):
        found = catalogue.entries(ENTRIES.where(trajectories.c.number.in_([best.worst for best in page])))
        by_number = {entry.number: entry for entry in found}
        for best in page:
            if best.reward > by_number[best.worst].reward:
                yield from (best, by_number[best.worst])
