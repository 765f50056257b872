"""Checks where the mesh keeps things: its databases, its artifacts, the Hub and Supabase.

The base install lacks the libraries for the remote ones, so each check imports its own, and is skipped without it.
"""

import base64
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryFile
from uuid import uuid4

from evomesh.cli.checks.finding import Finding, sentence
from evomesh.core.errors import EvomeshError, Invalid
from evomesh.core.extras import require_extra
from evomesh.core.settings import Settings
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.hub_access import require_write_access

_MIN_FREE_GB = 2


def database(settings: Settings) -> Finding:
    if settings.database_url:
        url = settings.database_url.get_secret_value()
        return _skip_without("sqlalchemy", extra="cluster", purpose="Checking PostgreSQL") or _check_postgres(url)

    folder = settings.home / "databases"
    finding = _check_folder(folder)
    if finding.status == "failed":
        return finding
    for file in sorted(folder.glob("*.sqlite3")):
        try:
            with closing(sqlite3.connect(f"{file.as_uri()}?mode=rw", uri=True)) as connection:
                (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
        except sqlite3.Error as error:
            verdict = str(error)
        if verdict != "ok":
            fix = "Stop the mesh. If the file is ours to write and not in use, restore EVOMESH_HOME from a backup."
            return Finding("failed", f"{file}: {sentence(verdict)}", fix)
    return finding._replace(detail=f"SQLite. {finding.detail}")


def _check_postgres(url: str) -> Finding:
    from sqlalchemy.exc import DBAPIError

    from evomesh.infra.storage import engines

    try:
        engine = engines.postgres(url, "doctor")
    except Invalid as error:
        return Finding("failed", "DATABASE_URL can't be used.", str(error))
    try:
        with engine.connect() as sql:  # never committed
            version = sql.exec_driver_sql("SHOW server_version").scalar_one().split()[0]
            sql.exec_driver_sql(f"CREATE TABLE doctor_{uuid4().hex} (number integer)")
    except DBAPIError as error:
        if getattr(error.orig, "sqlstate", None):  # the server has answered
            fix = "Name a writable server, and GRANT CREATE on the schema to the user."
        else:
            fix = "Start the server, or fix DATABASE_URL. Unset it for SQLite."
        first_line = str(error.orig).partition("\n")[0]
        return Finding("failed", sentence(first_line), fix)
    finally:
        engine.dispose()
    return Finding("ok", f"PostgreSQL {version} at {engine.url.host} lets us make tables in {engine.url.database}.")


def store(settings: Settings) -> Finding:
    if not settings.artifacts_url:
        return _check_folder(settings.home / "artifacts")
    key = f"doctor-{uuid4().hex}"
    try:
        artifacts = Artifacts.of(settings)
        artifacts.write(key, b"A test. It can be deleted.")
        artifacts.read(key)
        artifacts.delete(key)
    except (EvomeshError, OSError) as error:
        fix = "Make the bucket, and check AWS_ENDPOINT_URL and the keys. They must list, read, write and delete."
        return Finding("failed", sentence(error), fix)
    return Finding("ok", f"A file in {settings.artifacts_url} was written, read and deleted.")


def _check_folder(folder: Path) -> Finding:
    """A folder that does not exist yet is checked by its nearest parent that does."""
    try:
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        with TemporaryFile(dir=existing, buffering=0) as file:
            file.write(b"A test.")
    except OSError as error:
        fix = "Give this user that folder, make room in it, or set EVOMESH_HOME to another."
        return Finding("failed", f"{folder} can't be written: {error.strerror}.", fix)
    free_gb = shutil.disk_usage(existing).free / 1e9
    detail = f"{folder} can be written, and has {free_gb:.1f} GB free."
    if free_gb < _MIN_FREE_GB:
        return Finding("warning", detail, "Make room: `gc` deletes old runs' files, as does EVOMESH_DISK_BUDGET_GB.")
    return Finding("ok", detail)


def hub_token(settings: Settings) -> Finding:
    set_both = "Set both HF_TOKEN and HF_ORG to publish to the Hub."
    if settings.publishes_to_hub and not (settings.hf_token and settings.hf_org):
        return Finding("failed", "EVOMESH_PUBLISH_TO is hub.", set_both)
    publishes_locally = f"A publisher with these settings writes to {settings.home / 'published'}."
    if not settings.hf_token:
        if settings.hf_org and not settings.publish_to:
            return Finding("warning", f"HF_ORG has no token. {publishes_locally}", set_both)
        return Finding("skipped", publishes_locally)
    skipped = _skip_without("huggingface_hub", extra="server", purpose="Checking HF_TOKEN")
    if skipped:
        return skipped

    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError

    renew = "Make a token that may write to HF_ORG at https://huggingface.co/settings/tokens, and set HF_TOKEN."
    try:
        account = HfApi(token=settings.hf_token.get_secret_value().strip()).whoami()
        if not (settings.publishes_to_hub and settings.hf_org):
            return Finding("ok", f"It is {account['name']}'s, and serves downloads. {publishes_locally}")
        require_write_access(account, settings.hf_org)
    except Invalid as error:
        return Finding("failed", str(error), renew)
    except Exception as error:  # noqa: BLE001 (the library passes on the errors of its HTTP client)
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
            return Finding("failed", "The Hub refuses HF_TOKEN.", renew)
        fix = "Check the network, HTTPS_PROXY, HF_ENDPOINT and HF_HUB_OFFLINE."
        return Finding("failed", f"The Hub could not be asked ({type(error).__name__}).", fix)
    return Finding("ok", f"It is {account['name']}'s. Publications go to {settings.hf_org} on the Hub.")


def supabase(settings: Settings) -> Finding:
    if not settings.supabase_url:
        return Finding("skipped", "SUPABASE_URL is not set. It is optional.")
    if not settings.supabase_key:
        return Finding("failed", "There is no key, so nothing is recorded.", "Set SUPABASE_SERVICE_ROLE_KEY.")
    key = settings.supabase_key.get_secret_value()
    if _is_public_key(key):
        fix = "Set SUPABASE_SERVICE_ROLE_KEY to the project's secret key, or its service role key."
        return Finding("failed", "The key is the public one, which may write nothing.", fix)
    skipped = _skip_without("supabase", extra="server", purpose="Checking Supabase")
    if skipped:
        return skipped

    from evomesh.infra.storage.supabase import Supabase

    try:
        Supabase(settings.supabase_url, key).check()
    except EvomeshError as error:
        fix = "Check SUPABASE_URL and SUPABASE_SERVICE_ROLE_KEY, and apply the SQL in deploy/supabase/migrations."
        return Finding("failed", sentence(error), fix)
    return Finding("ok", f"{settings.supabase_url} takes the key, and has evomesh's tables.")


def _is_public_key(key: str) -> bool:
    """A read can't tell, because row-level security answers a public key with no rows."""
    try:
        claims = json.loads(base64.urlsafe_b64decode(key.split(".")[1] + "=="))
        return bool(claims["role"] == "anon")
    except (ValueError, LookupError, TypeError):  # it is no JWT
        return key.startswith("sb_publishable_")


def _skip_without(module: str, *, extra: str, purpose: str) -> Finding | None:
    try:
        require_extra(module, extra=extra, purpose=purpose)
    except Invalid as error:
        return Finding("skipped", str(error))
    return None
