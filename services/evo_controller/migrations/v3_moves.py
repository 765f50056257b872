"""A queue of each agent's moves, when to reconsider an agent, and scores by any metric."""

from alembic import op
from sqlalchemy import JSON, Column, DateTime, ForeignKey, Text, column, select, table, update

from evomesh.core.clock import now
from evomesh.infra.storage.columns import Int64, Str

revision = "3"
down_revision = "2"


def upgrade() -> None:
    time = DateTime(timezone=True)
    op.create_table(
        "controller_moves",
        Column("number", Int64, primary_key=True),
        Column("agent", Int64, ForeignKey("controller_agents.number"), nullable=False, index=True),
        Column("job", Str, nullable=False),
        Column("contest", Int64),
        Column("reason", Str, nullable=False),
        Column("not_before", time, nullable=False),
        Column("problem", Text),
    )
    op.execute(
        "INSERT INTO controller_moves (agent, job, contest, reason, not_before, problem) "
        "SELECT number, move, champion, move_reason, move_not_before, move_problem "
        "FROM controller_agents WHERE move IS NOT NULL"
    )
    for name in ("move", "move_reason", "move_not_before", "move_problem"):
        op.drop_column("controller_agents", name)

    op.add_column("controller_agents", Column("reconsider_at", time))
    op.create_index("ix_controller_agents_reconsider_at", "controller_agents", ["reconsider_at"])
    op.add_column("controller_constellations", Column("seen_at", time))
    op.execute(update(table("controller_constellations", column("seen_at", time))).values(seen_at=now()))

    sql = op.get_bind()
    populations = table("controller_populations", column("number"), column("result", JSON))
    for number, result in sql.execute(select(populations)).all():
        if result and "task_success_rate" in result:
            scores = {"score": result["task_success_rate"], "baseline_score": result["baseline_success_rate"]}
            sql.execute(update(populations).filter_by(number=number).values(result=result | scores))
