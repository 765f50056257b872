"""The local destination: repositories as folders, each of which appears whole or not at all."""

from pathlib import Path
from typing import Literal
from uuid import UUID

from hf_publisher.destination import Files, Kind, Stored, mark, staged


class LocalFolder:
    kind: Literal["local", "hub"] = "local"
    org = "local"

    def __init__(self, home: Path) -> None:
        self._home = home

    def files(self, kind: Kind, repository: str) -> set[str]:
        folder = self._folder(kind, repository)
        return {path.name for path in folder.iterdir()} if folder.exists() else set()

    def write(self, kind: Kind, repository: str, owner: UUID, files: Files, private: bool | None = None) -> Stored:
        folder = self._folder(kind, repository)
        if mark(owner) not in self.files(kind, repository):
            with staged(self._home, owner, files) as new:
                folder.parent.mkdir(parents=True, exist_ok=True)
                if folder.exists():
                    folder.rename(new.with_name("old"))
                new.rename(folder)
        return Stored(folder.as_uri(), private=True)

    def url_of(self, stored: Stored, file: str) -> str:
        return f"{stored.url}/{file}"

    def _folder(self, kind: Kind, repository: str) -> Path:
        return self._home / "published" / f"{kind}s" / repository
