"""Choosing the trajectories to export."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from pydantic import Field
from sqlalchemy import ColumnElement, FromClause, select
from sqlalchemy.orm import Mapped

from evomesh.core.batching import batched
from evomesh.core.errors import Damaged, NotFound
from evomesh.core.tasks import Split
from evomesh.core.validation import StrictModel
from evomesh.data.trajectories.export_forms import Form, Format, encode, rows_in
from evomesh.infra.storage.episodes import verify_shard
from rl_coordinator.tables import TrajectoryRow, trajectories
from rl_coordinator.trajectories.catalog import ENTRIES, Entry, TrajectoryCatalog, describe_damage, is_held_out

_NOTHING_MATCHES = {
    "rows": "No trajectory matches.",
    "sft": "No trajectory matches. The sft form takes episodes with a reply that did not fail.",
    "dpo": "No pair matches. The dpo form needs episodes with one prompt, other replies and other rewards.",
}


class ExportQuery(StrictModel):
    form: Form = "rows"
    format: Format = "jsonl"
    run_id: str | None = None
    split: Split | None = Field(default=None, description="For sft and dpo, train unless given.")
    min_reward: float | None = None
    max_reward: float | None = None
    raw: bool = Field(default=False, description="Leave secrets in.")
    skip_damaged: bool = Field(default=False, description="Leave out what lies in damaged files.")


class _BestOfGroup(Entry):
    __abstract__ = True

    worst_number: Mapped[int]  # of the same group


def export(catalog: TrajectoryCatalog, query: ExportQuery) -> Iterator[bytes]:
    """Raises here, and not in mid-stream, when there is nothing to export."""
    catalog.catch_up()
    entries = _choose_entries(catalog, query, _damaged_shards(catalog, query))
    rows = rows_in(query.form, (trajectory for _, trajectory in catalog.load(entries, raw=query.raw)))
    first_row = next(rows, None)
    if first_row is None:
        raise NotFound(_NOTHING_MATCHES[query.form])
    return encode(chain([first_row], rows), query.form, query.format)


def _choose_entries(catalog: TrajectoryCatalog, query: ExportQuery, damaged_shards: set[str]) -> Iterator[Entry]:
    if query.form == "dpo":
        for best, worst in _preference_pairs(catalog, query):
            if best.shard not in damaged_shards and worst.shard not in damaged_shards:
                yield best
                yield worst
    else:
        for entry in catalog.scan(Entry, ENTRIES.where(*_conditions(trajectories, query)), query.run_id):
            if entry.shard not in damaged_shards:
                yield entry


def _damaged_shards(catalog: TrajectoryCatalog, query: ExportQuery) -> set[str]:
    """Shards are checked before the first byte goes out, since a stream that breaks off can't say why."""
    matching = select(trajectories.c.shard, trajectories.c.run_id).where(*_conditions(trajectories, query))
    run_ids = {row.shard: row.run_id for row in catalog.scan(TrajectoryRow, matching, query.run_id) if row.shard}
    damaged = set()
    for key, run_id in run_ids.items():
        try:
            verify_shard(catalog.artifacts, key)
        except (Damaged, FileNotFoundError) as error:
            if not query.skip_damaged:
                advice = "To export the rest, set skip_damaged (--skip-damaged)."
                raise Damaged(f"{describe_damage(run_id, key)} {advice}") from error
            damaged.add(key)
    return damaged


def _conditions(table: FromClause, query: ExportQuery) -> Iterator[ColumnElement[bool]]:
    is_for_training = query.form != "rows"
    split = query.split
    if split is None and is_for_training:
        split = "train"

    if split:
        yield table.c.split == split
    if split == "train":
        yield ~is_held_out(table)
    if query.min_reward is not None:
        yield table.c.reward >= query.min_reward
    if query.max_reward is not None:
        yield table.c.reward <= query.max_reward
    if is_for_training:
        yield table.c.usable
    if query.form == "sft" and query.min_reward is None and query.max_reward is None:
        yield table.c.success.is_not(False)
        # As `Trajectory.is_good` has it. Logs that nobody has rated are taken too.
        yield table.c.success.is_not(None) | (table.c.reward > 0) | table.c.reward.is_(None)


def _preference_pairs(catalog: TrajectoryCatalog, query: ExportQuery) -> Iterator[tuple[Entry, Entry]]:
    """The best and the worst episode of each group whose rewards differ."""
    # The filters come first, so that a large group which they rule out is not searched for each of its rows.
    best_of_groups = ENTRIES.where(
        *_conditions(trajectories, query), trajectories.c.number == _extreme_of_group(query, best=True)
    ).add_columns(_extreme_of_group(query, best=False).label("worst_number"))

    for page in batched(catalog.scan(_BestOfGroup, best_of_groups, query.run_id), 500):
        worst_entries = ENTRIES.where(trajectories.c.number.in_([best.worst_number for best in page]))
        worst_by_number = {entry.number: entry for entry in catalog.rows(Entry, worst_entries)}
        for best in page:
            worst = worst_by_number[best.worst_number]
            if best.reward != worst.reward:
                yield best, worst


def _extreme_of_group(query: ExportQuery, *, best: bool) -> ColumnElement[Any]:
    """A subquery for the number of the best or the worst episode in the group of the outer row."""
    sibling = trajectories.alias()
    group = select(sibling.c.number).where(
        sibling.c.siblings == trajectories.c.siblings, sibling.c.reward.is_not(None), *_conditions(sibling, query)
    )
    if best:
        ordered = group.order_by(sibling.c.reward.desc(), sibling.c.number.desc())
    else:
        ordered = group.order_by(sibling.c.reward, sibling.c.number)
    return ordered.limit(1).correlate(trajectories).scalar_subquery()
