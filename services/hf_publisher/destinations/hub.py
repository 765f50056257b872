"""The Hugging Face Hub as a destination. Every step is idempotent, so it can be repeated after a crash."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    constants,
    get_session,
    set_client_factory,
)
from huggingface_hub.errors import (
    HfHubHTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
)
from huggingface_hub.hf_api import DatasetInfo, ModelInfo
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
from hf_publisher.destinations.base import (
    AccessDenied,
    Checksum,
    Destination,
    Fence,
    RateLimited,
    RepoType,
    TransientError,
    Upload,
    WrittenRepository,
    marker_name,
    staged,
)

_TIMEOUT = httpx2.Timeout(300, connect=20)
_DEFAULT_WAIT_SECONDS = 30
_MAX_WAIT_SECONDS = 24 * 3600
_WRAPPER_ERRORS = (RuntimeError, LocalEntryNotFoundError)  # the library wraps errors of uploads and downloads in these


class Hub(Destination):
    name = "hub"
    loads_by_id = True

    def __init__(self, settings: Settings, fence: Fence) -> None:
        super().__init__(settings, fence)
        if not (settings.hf_token and settings.hf_org):
            raise Invalid("EVOMESH_PUBLISH_TO=hub needs both HF_TOKEN and HF_ORG.")
        self.org = settings.hf_org
        self.problem = "The Hub has not checked HF_TOKEN yet."
        self._private_by_default = settings.hub_private
        self._api = HfApi(token=settings.hf_token.get_secret_value().strip())
        # The library's own client never times out, and sleeps through some rate limits but not others.
        hooks = {"request": get_session().event_hooks["request"], "response": [_raise_on_rate_limit]}
        set_client_factory(lambda: httpx2.Client(event_hooks=hooks, follow_redirects=True, timeout=_TIMEOUT))
        disable_progress_bars()

    def write(self, repo_type: RepoType, repository: str, upload: Upload) -> WrittenRepository:
        private = self._private_by_default if upload.private is None else upload.private
        with _translated_errors():
            url = str(self._api.create_repo(repository, repo_type=repo_type, private=private, exist_ok=True))
            head = self._head(repo_type, repository)
            revision = head.sha
            if upload.overwrite or marker_name(upload.owner) not in _paths(head):
                if private and head.private is False:
                    raise Conflict(f"{url} exists and is public. Make it private, or allow a public one.")
                revision = self._commit(repo_type, repository, upload, head)
            tag = f"evomesh-{upload.owner.hex[:8]}"
            self._api.create_tag(repository, repo_type=repo_type, tag=tag, revision=revision, exist_ok=True)
        return WrittenRepository(url, private if head.private is None else head.private, revision)

    def _commit(self, repo_type: RepoType, repository: str, upload: Upload, head: ModelInfo | DatasetInfo) -> str:
        with staged(self.home, upload) as folder:
            files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
            deletions = [CommitOperationDelete(path) for path in sorted(_paths(head) - files.keys())]
            additions = [CommitOperationAdd(path, file) for path, file in files.items()]
            self._require_xet_token(repo_type, repository)
            self.fence()
            # With its parent named, a commit whose reply was lost and its retry can't both succeed.
            commit = self._api.create_commit(
                repository,
                [*deletions, *additions],
                repo_type=repo_type,
                commit_message="Publish with evomesh",
                parent_commit=head.sha,
            )
        return str(commit.oid)

    def _require_xet_token(self, repo_type: RepoType, repository: str) -> None:
        """Xet's client asks for this token too, but reports any refusal as a lost connection."""
        if not constants.HF_HUB_DISABLE_XET:
            url = f"{self._api.endpoint}/api/{repo_type}s/{repository}/xet-write-token/main"
            hf_raise_for_status(get_session().get(url, headers=build_hf_headers(token=self._api.token)))

    def check_access(self) -> None:
        with _translated_errors():
            account = self._api.whoami()
        require_write_access(account, self.org)

    def files(self, repo_type: RepoType, repository: str) -> set[str]:
        with _translated_errors(), suppress(RepositoryNotFoundError):
            return _paths(self._head(repo_type, repository))
        return set()

    def checksums(self, repo_type: RepoType, repository: str) -> dict[str, Checksum]:
        with _translated_errors(), suppress(RepositoryNotFoundError):
            head = self._head(repo_type, repository, files_metadata=True)
            return {
                file.rfilename: Checksum(size=file.size or 0, sha256=file.lfs.sha256 if file.lfs else None)
                for file in head.siblings or ()
            }
        return {}

    def read(self, repo_type: RepoType, repository: str, path: str) -> bytes:
        with _translated_errors(), TemporaryDirectory() as cache:
            return Path(self._api.hf_hub_download(repository, path, repo_type=repo_type, cache_dir=cache)).read_bytes()

    def url_of(self, written: WrittenRepository, path: str) -> str:
        return f"{written.url}/resolve/{written.revision}/{path}"

    def _head(self, repo_type: RepoType, repository: str, *, files_metadata: bool = False) -> ModelInfo | DatasetInfo:
        get_info = self._api.model_info if repo_type == "model" else self._api.dataset_info
        return get_info(repository, revision="main", files_metadata=files_metadata)


def _paths(head: ModelInfo | DatasetInfo) -> set[str]:
    """Without the file that the Hub puts into every new repository."""
    return {file.rfilename for file in head.siblings or ()} - {".gitattributes"}


def _raise_on_rate_limit(response: httpx2.Response) -> None:
    if response.status_code != 429:
        return
    waits: list[float] = []
    limit = parse_ratelimit_headers(response.headers)
    if limit and not limit.remaining:
        waits.append(limit.reset_in_seconds)
    retry_after = response.headers.get("Retry-After", "").strip()
    with suppress(ValueError):
        if retry_after.isdecimal():
            waits.append(int(retry_after))
        else:
            waits.append((as_utc(parsedate_to_datetime(retry_after)) - now()).total_seconds())
    seconds = max(waits, default=_DEFAULT_WAIT_SECONDS)
    raise RateLimited(min(max(seconds, 1), _MAX_WAIT_SECONDS))


@contextmanager
def _translated_errors() -> Iterator[None]:
    """Sorts the library's errors into those that a retry may fix, and those that the operator must fix."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if type(error) in _WRAPPER_ERRORS and error.__cause__ else error
        if isinstance(cause, RateLimited):
            raise RateLimited(cause.seconds) from error
        if isinstance(cause, OfflineModeIsEnabled):
            raise Invalid("HF_HUB_OFFLINE is set. Unset it, or set EVOMESH_PUBLISH_TO=local.") from error
        if isinstance(cause, httpx2.TransportError | ConnectionError):
            raise TransientError(f"The Hub does not answer ({type(cause).__name__}).") from error
        if isinstance(cause, HfHubHTTPError):
            raise _error_for_status(cause) from error
        raise


def _error_for_status(error: HfHubHTTPError) -> Exception:
    status = error.response.status_code
    details = shorten(" ".join((error.server_message or "").split()), 300)
    message = f"The Hub answered HTTP {status} ({details})." if details else f"The Hub answered HTTP {status}."
    if status in (401, 403):
        return AccessDenied(f"{message} Check that HF_TOKEN is valid, and may write to HF_ORG.")
    if status in (400, 402, 413, 422):
        return Invalid(message)
    return TransientError(message)
