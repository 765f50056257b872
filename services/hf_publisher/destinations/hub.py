"""The Hugging Face Hub as a destination. Every call blocks, and every step can be done again after a crash."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import httpx2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, get_session, set_client_factory
from huggingface_hub.errors import (
    HfHubHTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
)
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    disable_progress_bars,
    hf_raise_for_status,
    parse_ratelimit_headers,
)

from evomesh.core.clock import as_utc, now
from evomesh.core.errors import Conflict, Invalid
from evomesh.core.settings import Settings
from evomesh.core.text import shorten
from evomesh.infra.storage.hub_access import require_write_access
from hf_publisher.destinations.base import Checksum, Kind, Stored, Upload, mark, staged
from hf_publisher.destinations.errors import AccessDenied, RateLimited, TransientError

_TIMEOUT = httpx2.Timeout(300, connect=20)
_LONGEST_WAIT = 24 * 3600
_WRAPPERS = RuntimeError, LocalEntryNotFoundError  # of an upload's error, and of a download's


class Hub:
    kind: Literal["local", "hub"] = "hub"

    def __init__(self, settings: Settings, fence: Callable[[], object]) -> None:
        """`fence` raises if another publisher has taken over."""
        self._fence = fence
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

    def checksums(self, kind: Kind, repository: str) -> dict[str, Checksum]:
        with _explained(), suppress(RepositoryNotFoundError):
            info: Any = self._api.repo_info(repository, repo_type=kind, revision="main", files_metadata=True)
            return {
                file.rfilename: Checksum(size=file.size or 0, sha256=file.lfs.sha256 if file.lfs else None)
                for file in info.siblings or ()
            }
        return {}

    def read(self, kind: Kind, repository: str, name: str) -> bytes:
        with _explained(), TemporaryDirectory() as cache:
            return Path(self._api.hf_hub_download(repository, name, repo_type=kind, cache_dir=cache)).read_bytes()

    def write(self, kind: Kind, repository: str, upload: Upload) -> Stored:
        api = self._api
        private = self._private if upload.private is None else upload.private
        with _explained():
            url = str(api.create_repo(repository, repo_type=kind, private=private, exist_ok=True))
            head = api.repo_info(repository, repo_type=kind, revision="main")
            revision, tag = head.sha, f"evomesh-{upload.owner.hex[:8]}"
            if upload.again or mark(upload.owner) not in _names(head):
                if private and head.private is False:
                    raise Conflict(f"{url} exists and is public. Make it private, or allow a public one.")
                revision = self._commit(kind, repository, upload, head)
            api.create_tag(repository, repo_type=kind, tag=tag, revision=revision, exist_ok=True)
        return Stored(url, private if head.private is None else head.private, revision)

    def url_of(self, stored: Stored, file: str) -> str:
        return f"{stored.url}/resolve/{stored.revision}/{file}"

    def _commit(self, kind: Kind, repository: str, upload: Upload, head: Any) -> str:
        with staged(self._home, upload) as folder:
            paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
            operations: list[Any] = [CommitOperationDelete(name) for name in sorted(_names(head) - paths.keys())]
            operations += [CommitOperationAdd(name, path) for name, path in paths.items()]
            self._require_xet_token(kind, repository)
            self._fence()
            # With its parent named, a commit whose answer was lost and one that repeats it can't both land.
            commit = self._api.create_commit(
                repository, operations, repo_type=kind, commit_message="Publish with evomesh", parent_commit=head.sha
            )
        return str(commit.oid)

    def _require_xet_token(self, kind: Kind, repository: str) -> None:
        """Xet's client asks for it too, and reports any refusal as a lost connection."""
        if not constants.HF_HUB_DISABLE_XET:
            url = f"{self._api.endpoint}/api/{kind}s/{repository}/xet-write-token/main"
            hf_raise_for_status(get_session().get(url, headers=build_hf_headers(token=self._api.token)))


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
        cause = error.__cause__ if type(error) in _WRAPPERS and error.__cause__ else error
        if isinstance(cause, RateLimited):
            raise RateLimited(cause.seconds) from error
        if isinstance(cause, OfflineModeIsEnabled):
            raise Invalid("HF_HUB_OFFLINE is set. Unset it, or set EVOMESH_PUBLISH_TO=local.") from error
        if isinstance(cause, httpx2.TransportError | ConnectionError):
            raise TransientError(f"The Hub does not answer ({type(cause).__name__}).") from error
        if not isinstance(cause, HfHubHTTPError):
            raise
        status, said = cause.response.status_code, shorten(" ".join((cause.server_message or "").split()), 300)
        answer = f"The Hub answered HTTP {status}{f' ({said})' if said else ''}."
        if status in (401, 403):
            raise AccessDenied(f"{answer} Check that HF_TOKEN is valid, and may write to HF_ORG.") from error
        raise (Invalid if status in (400, 402, 413, 422) else TransientError)(answer) from error
