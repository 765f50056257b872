"""Reading and writing Supabase's tables. Every call blocks, and may be repeated without harm."""

import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import to_jsonable_python

from evomesh.core.batching import batched
from evomesh.core.errors import Invalid, Unavailable
from evomesh.core.settings import Settings
from evomesh.core.text import shorten, storable

log = logging.getLogger(__name__)

RUNS = "agentgym_training_runs"
TRAJECTORIES = "agentgym_trajectories"
PUBLICATIONS = "agentgym_publications"
EVENTS = "agentgym_events"
PACKETS = "geometry_cgp_v1"

_IDS_IN_A_URL = 100
_RETURN_NOTHING: Any = "minimal"
# These are matched against "CODE message": Supabase's gateway and its local server don't always give a code.
_BAD_DATA = re.compile(r"^((22|23|54)\w{3}|413) |violates [\w -]*constraint")  # a bad value, or too much
_ADVICE = {
    r"^(42P01|42703|42P10|PGRST20[45]) |does not exist": " Apply evomesh's SQL migration.",
    r"^(42501|40[13]|PGRST301) |API key|row-level security": " Give it the project's secret or service role key.",
}


class _BadRow(Unavailable):
    """The fault lies with a row."""


def connect_supabase(settings: Settings) -> "Supabase | None":
    if settings.supabase_url and settings.supabase_key:
        return Supabase(settings.supabase_url, settings.supabase_key.get_secret_value())
    if settings.supabase_url:
        log.warning("SUPABASE_URL is set and SUPABASE_SERVICE_ROLE_KEY is not, so nothing is recorded there.")
    return None


class Supabase:
    def __init__(self, url: str, key: str) -> None:
        import httpx  # these take 30 MB, which a mesh without Supabase can do without
        from postgrest import APIError
        from supabase import ClientOptions, SupabaseException, create_client

        self._api_error = APIError
        self._transport_error = httpx.HTTPError
        options = ClientOptions(httpx_client=httpx.Client(timeout=20), auto_refresh_token=False, persist_session=False)
        try:
            self._client = create_client(url, key, options)
        except SupabaseException as error:
            raise Invalid(f"SUPABASE_URL or its key is wrong: {error}") from error

    def check(self) -> None:
        self._send(self._client.table(PUBLICATIONS).select("id").limit(1))

    def upsert(self, table: str, key: str, rows: Sequence[dict[str, Any]]) -> set[str]:
        """A row that Supabase refuses is left out, so that it holds up no other. Returns the keys of those."""
        rows = list({row[key]: row for row in rows}.values())  # one key twice would fail them all
        if not rows:
            return set()
        try:
            body = storable(to_jsonable_python(rows), nul=False)
            self._send(self._client.table(table).upsert(body, on_conflict=key, returning=_RETURN_NOTHING))
        except _BadRow as error:
            if len(rows) == 1:
                log.error("%s of %s is left out of the record. %s", rows[0][key], table, error)
                return {rows[0][key]}
            half = len(rows) // 2
            return self.upsert(table, key, rows[:half]) | self.upsert(table, key, rows[half:])
        return set()

    def update(self, table: str, ids: Sequence[str], values: dict[str, Any]) -> None:
        for page in batched(ids, _IDS_IN_A_URL):
            self._send(self._client.table(table).update(values, returning=_RETURN_NOTHING).in_("id", page))

    def find(self, table: str, column: str, values: Sequence[str]) -> Iterator[dict[str, Any]]:
        """A server may silently cap the rows of a reply, so only an empty page is the last."""
        for page in batched(values, _IDS_IN_A_URL):
            rows: list[dict[str, Any]] = []
            while True:
                query = self._client.table(table).select("*").in_(column, page)
                if rows:
                    query = query.gt("id", rows[-1]["id"])
                rows = self._send(query.order("id"))
                if not rows:
                    break
                yield from rows

    def newest_packets(self, count: int, namespace: str | None) -> list[dict[str, Any]]:
        """The oldest of them first. A platform that has no such view has no packets."""
        query = self._client.table(PACKETS).select("payload,created_at")
        query = query.eq("payload->>namespace", namespace) if namespace else query
        try:
            return list(reversed(self._send(query.order("created_at", desc=True).limit(count))))
        except Unavailable as error:
            if re.search(rf"(42P01|PGRST205) |{PACKETS}\S* does not exist", str(error)):
                return []
            raise

    def _send(self, request: Any) -> Any:
        try:
            return request.execute().data
        except self._api_error as error:
            message = f"{error.code or ''} {shorten(str(error.message), 300).rstrip('.')}".strip()
            advice = next((advice for pattern, advice in _ADVICE.items() if re.search(pattern, message)), "")
            error_type = _BadRow if _BAD_DATA.search(message) else Unavailable
            raise error_type(f"Supabase answered: {message}.{advice}") from error
        except (self._transport_error, ValueError) as error:
            raise Unavailable(f"Supabase does not answer ({type(error).__name__}).") from error
