"""The Hugging Face Hub as a destination. Every call blocks, and every step can be done again after a crash."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any, Literal
from uuid import UUID

import httpx2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_session, set_client_factory
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled, RepositoryNotFoundError
from huggingface_hub.utils import disable_progress_bars, parse_ratelimit_headers  # type: ignore[attr-defined]

from evomesh.clock import as_utc, now
from evomesh.errors import Conflict, Invalid
from evomesh.settings import Settings
from evomesh.storage.hub_access import require_write_access
from evomesh.text import shorten
from hf_publisher.destination import Files, Kind, Stored, mark, staged
from hf_publisher.setbacks import Denied, Passing, RateLimited

_TIMEOUT = httpx2.Timeout(300, connect=20)
_LONGEST_WAIT = 24 * 3600


class Hub:
    kind: Literal["local", "hub"] = "hub"

    def __init__(self, settings: Settings) -> None:
        if not (settings.hf_token and settings.hf_org):
            raise Invalid("EVOMESH_PUBLISH_TO=hub needs both HF_TOKEN and HF_ORG.")
        self.org, self._home, self._private = settings.hf_org, settings.home, settings.hub_private
        self._api = HfApi(token=settings.hf_token.get_secret_value().strip())
        # The library's own client never times out, and sleeps through some rate limits but not others.
        hooks = {"request": get_session().event_hooks["request"], "response": [_notice_rate_limit]}
        set_client_factory(lambda: httpx2.Client(event_hooks=hooks, follow_redirects=True, timeout=_TIMEOUT))
        disable_progress_bars()

    def check_token(self) -> None:
        with _explained():
            account = self._api.whoami()
        require_write_access(account, self.org)

    def files(self, kind: Kind, repository: str) -> set[str]:
        with _explained(), suppress(RepositoryNotFoundError):
            return _names(self._api.repo_info(repository, repo_type=kind, revision="main"))
        return set()

    def write(self, kind: Kind, repository: str, owner: UUID, files: Files, private: bool | None = None) -> Stored:
        api, private = self._api, self._private if private is None else private
        with _explained():
            url = str(api.create_repo(repository, repo_type=kind, private=private, exist_ok=True))
            head = api.repo_info(repository, repo_type=kind, revision="main")
            revision, tag = head.sha, f"evomesh-{owner.hex[:8]}"
            if mark(owner) not in _names(head):
                if private and head.private is False:
                    raise Conflict(f"{url} exists and is public. Make it private, or allow a public one.")
                revision = self._commit(kind, repository, owner, files, head)
            api.create_tag(repository, repo_type=kind, tag=tag, revision=revision, exist_ok=True)
        return Stored(url, private if head.private is None else head.private, revision)

    def url_of(self, stored: Stored, file: str) -> str:
        return f"{stored.url}/resolve/{stored.revision}/{file}"

    def _commit(self, kind: Kind, repository: str, owner: UUID, files: Files, head: Any) -> str:
        with staged(self._home, owner, files) as folder:
            paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
            operations: list[Any] = [CommitOperationDelete(name) for name in sorted(_names(head) - paths.keys())]
            operations += [CommitOperationAdd(name, path) for name, path in paths.items()]
            # With its parent named, a commit whose answer was lost and one that repeats it can't both land.
            commit = self._api.create_commit(
                repository, operations, repo_type=kind, commit_message="Publish with evomesh", parent_commit=head.sha
            )
        return str(commit.oid)


def _names(info: Any) -> set[str]:
    """Without the file that the Hub puts into every new repository."""
    return {sibling.rfilename for sibling in info.siblings or ()} - {".gitattributes"}


def _notice_rate_limit(response: httpx2.Response) -> None:
    if response.status_code != 429:
        return
    limit, after = parse_ratelimit_headers(response.headers), response.headers.get("Retry-After", "").strip()
    waits: list[float] = [limit.reset_in_seconds] if limit and not limit.remaining else []
    with suppress(ValueError):
        waits.append(
            int(after) if after.isdecimal() else (as_utc(parsedate_to_datetime(after)) - now()).total_seconds()
        )
    raise RateLimited(min(max(1, *waits or [30]), _LONGEST_WAIT))


@contextmanager
def _explained() -> Iterator[None]:
    """Tells what may pass from what the operator must mend."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if type(error) is RuntimeError and error.__cause__ else error  # as an upload's is
        if isinstance(cause, RateLimited):
            raise RateLimited(cause.seconds) from error
        if isinstance(cause, OfflineModeIsEnabled):
            raise Invalid("HF_HUB_OFFLINE is set. Unset it, or set EVOMESH_PUBLISH_TO=local.") from error
        if isinstance(cause, httpx2.TransportError):
            raise Passing(f"The Hub does not answer ({type(cause).__name__}).") from error
        if not isinstance(cause, HfHubHTTPError):
            raise
        status, said = cause.response.status_code, shorten(" ".join((cause.server_message or "").split()), 300)
        answer = f"The Hub answered HTTP {status}{f' ({said})' if said else ''}."
        if status in (401, 403):
            raise Denied(f"{answer} Check that HF_TOKEN is valid, and may write to HF_ORG.") from error
        raise (Invalid if status in (400, 402, 413, 422) else Passing)(answer) from error
