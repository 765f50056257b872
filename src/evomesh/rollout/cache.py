"""What a run has paid for, such as judgements and a teacher's episodes. A later attempt finds it here."""

from collections.abc import Iterator


class RunCache:
    """This one is in memory. A worker's is in the artifact store. Its methods block, and any thread may call them."""

    def __init__(self) -> None:
        self._values: dict[tuple[str, str], bytes] = {}

    def get(self, kind: str, key: str) -> bytes | None:
        return self._values.get((kind, key))

    def put(self, kind: str, key: str, value: bytes) -> None:
        self._values[kind, key] = value

    def values(self, kind: str) -> Iterator[bytes]:
        return (value for (own_kind, _), value in self._values.items() if own_kind == kind)
