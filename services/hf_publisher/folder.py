"""The local destination: repositories as folders, each of which appears whole or not at all."""

import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, get_args
from uuid import UUID

from evomesh.errors import Conflict

Kind = Literal["models", "datasets"]
Files = Mapping[str, Iterable[bytes]]

_OWNER = ".evomesh-run"


class LocalFolder:
    def __init__(self, home: Path) -> None:
        self._root = home / "published"

    def name_for(self, run_id: str, run_uuid: UUID) -> str:
        """Never one that another run has: a file system may ignore case, and a folder may outlive the database."""
        for name in (f"local/agentgym-{run_id}", f"local/agentgym-{run_id}.{run_uuid.hex[:8]}"):
            if all(self._available(self._root / kind / name, run_uuid) for kind in get_args(Kind)):
                return name
        raise Conflict(f"Something else lies where the repository {name} belongs. Move it away.")

    def write(self, kind: Kind, name: str, run_uuid: UUID, files: Files) -> str:
        """Returns the repository's URL. One that is there already was written whole before a crash."""
        final = self._root / kind / name
        if not final.exists():
            staging = self._root / ".staging" / f"{run_uuid}-{kind}"
            shutil.rmtree(staging, ignore_errors=True)
            try:
                for path, chunks in {**files, _OWNER: [str(run_uuid).encode()]}.items():
                    _write(staging / path, chunks)
                final.parent.mkdir(parents=True, exist_ok=True)
                staging.rename(final)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
        return final.as_uri()

    @staticmethod
    def _available(folder: Path, run_uuid: UUID) -> bool:
        owner = folder / _OWNER
        return not folder.exists() or (owner.is_file() and owner.read_text() == str(run_uuid))


def _write(path: Path, chunks: Iterable[bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())
