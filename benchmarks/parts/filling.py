"""Filling the coordinator's tables with copies of real rows, for timing its lists."""

import io
import json
import sqlite3
from contextlib import closing
from pathlib import Path

from evomesh.sdk.api import Api

_STRIDE = 10_000  # the coordinator gets its turn between two


def fill(home: Path, api: Api, runs: int, trajectories: int) -> None:
    rows = ({"messages": [{"role": "user", "content": f"{n} {'x' * 2000}"}]} for n in range(100))
    api.upload("/agentgym/trajectories/import", io.BytesIO("\n".join(map(json.dumps, rows)).encode()), run_id="real")
    api.upload("/agentgym/dataset/publish", io.BytesIO(), dataset_name="real", run_id="real")
    with closing(sqlite3.connect(home / "databases/coordinator.sqlite3", timeout=60)) as sql:
        name = "'filled-' || n"
        _copy(sql, "runs", "number = 1", runs, id=name, run_id=name, status="'completed'", untidy="0")
        _copy(sql, "publications", "number = 1", runs, id=name, repo_url=name)
        changed = {"id": name, "session_id": name, "run_id": "'filled-' || (n / 100)", "position": "n % 100"}
        where = "run_id = 'real' AND position = 0"
        _copy(sql, "trajectories", where, trajectories, **changed, publication="CASE WHEN n % 2 THEN 1 END")


def _copy(sql: sqlite3.Connection, table: str, where: str, count: int, **changed: str) -> None:
    table = f"coordinator_{table}"
    names = [row[1] for row in sql.execute(f"PRAGMA table_info({table})") if row[1] != "number"]
    values = ", ".join(changed.get(name, name) for name in names)
    for start in range(0, count, _STRIDE):
        with sql:
            sql.execute(
                f"INSERT INTO {table} ({', '.join(names)}) WITH RECURSIVE numbers(n) AS "
                f"(SELECT {start} UNION ALL SELECT n + 1 FROM numbers LIMIT {min(_STRIDE, count - start)}) "
                f"SELECT {values} FROM (SELECT * FROM {table} WHERE {where} LIMIT 1), numbers"
            )
