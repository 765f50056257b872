"""Where the mesh keeps things: its databases, its artifacts, and the Hub and Supabase."""

import base64
import json
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryFile
from uuid import uuid4

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError
from sqlalchemy.exc import DBAPIError

from evomesh.cli.checks.finding import Finding, sentence
from evomesh.core.errors import EvomeshError, Invalid
from evomesh.core.settings import Settings
from evomesh.infra.storage import engines
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.infra.storage.hub_access import require_write_access
from evomesh.infra.storage.supabase import Supabase

_LITTLE_GB = 2


def database(settings: Settings) -> Finding:
    if settings.database_url:
        return _postgres(settings.database_url.get_secret_value())
    folder = settings.home / "databases"
    if (finding := _folder(folder)).status == "failed":
        return finding
    for file in sorted(folder.glob("*.sqlite3")):
        try:
            with closing(sqlite3.connect(f"{file.as_uri()}?mode=rw", uri=True)) as connection:
                (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
        except sqlite3.Error as error:
            verdict = str(error)
        if verdict != "ok":
            cure = "Stop the mesh. If the file is ours to write and not in use, restore EVOMESH_HOME from a backup."
            return Finding("failed", f"{file}: {sentence(verdict)}", cure)
    return finding._replace(detail=f"SQLite. {finding.detail}")


def _postgres(url: str) -> Finding:
    try:
        engine = engines.postgres(url, "doctor")
    except Invalid as error:
        return Finding("failed", "DATABASE_URL can't be used.", str(error))
    try:
        with engine.connect() as sql:  # never committed
            version = sql.exec_driver_sql("SHOW server_version").scalar_one().split()[0]
            sql.exec_driver_sql(f"CREATE TABLE doctor_{uuid4().hex} (number integer)")
    except DBAPIError as error:
        connected = getattr(error.orig, "sqlstate", None)
        cure = "Name a writable server, and GRANT CREATE on the schema to the user." if connected else None
        cause = sentence(str(error.orig).partition("\n")[0])
        return Finding("failed", cause, cure or "Start the server, or mend DATABASE_URL. Unset it for SQLite.")
    finally:
        engine.dispose()
    return Finding("ok", f"PostgreSQL {version} at {engine.url.host} lets us make tables in {engine.url.database}.")


def store(settings: Settings) -> Finding:
    if not settings.artifacts_url:
        return _folder(settings.home / "artifacts")
    try:
        artifacts, key = Artifacts.of(settings), f"doctor-{uuid4().hex}"
        artifacts.write(key, b"A test. It can be deleted.")
        artifacts.read(key)
        artifacts.delete(key)
    except (EvomeshError, OSError) as error:
        cure = "Make the bucket, and check AWS_ENDPOINT_URL and the keys. They must list, read, write and delete."
        return Finding("failed", sentence(error), cure)
    return Finding("ok", f"A file in {settings.artifacts_url} was written, read and deleted.")


def _folder(folder: Path) -> Finding:
    try:
        nearest = next(place for place in (folder, *folder.parents) if place.exists())
        with TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"A test.")
    except OSError as error:
        cure = "Give this user that folder, make room in it, or set EVOMESH_HOME to another."
        return Finding("failed", f"{folder} can't be written: {error.strerror}.", cure)
    free = shutil.disk_usage(nearest).free / 1e9
    detail = f"{folder} can be written, and has {free:.1f} GB free."
    if free < _LITTLE_GB:
        return Finding("warning", detail, "Make room: `gc` deletes old runs' files, as does EVOMESH_DISK_BUDGET_GB.")
    return Finding("ok", detail)


def hub_token(settings: Settings) -> Finding:
    both = "Set both HF_TOKEN and HF_ORG to publish to the Hub."
    if settings.publishes_to_hub and not (settings.hf_token and settings.hf_org):
        return Finding("failed", "EVOMESH_PUBLISH_TO is hub.", both)
    local = f"A publisher with these settings writes to {settings.home / 'published'}."
    if not settings.hf_token:
        unmatched = settings.hf_org and not settings.publish_to
        return Finding("warning", f"HF_ORG has no token. {local}", both) if unmatched else Finding("skipped", local)
    renew = "Make a token that may write to HF_ORG at https://huggingface.co/settings/tokens, and set HF_TOKEN."
    try:
        account = HfApi(token=settings.hf_token.get_secret_value().strip()).whoami()
        if not (settings.publishes_to_hub and settings.hf_org):
            return Finding("ok", f"It is {account['name']}'s, and serves downloads. {local}")
        require_write_access(account, settings.hf_org)
    except Invalid as error:
        return Finding("failed", str(error), renew)
    except Exception as error:  # noqa: BLE001 (the library passes on those of its HTTP client)
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
            return Finding("failed", "The Hub refuses HF_TOKEN.", renew)
        cure = "Check the network, HTTPS_PROXY, HF_ENDPOINT and HF_HUB_OFFLINE."
        return Finding("failed", f"The Hub could not be asked ({type(error).__name__}).", cure)
    return Finding("ok", f"It is {account['name']}'s. Publications go to {settings.hf_org} on the Hub.")


def supabase(settings: Settings) -> Finding:
    if not settings.supabase_url:
        return Finding("skipped", "SUPABASE_URL is not set. It is optional.")
    if not settings.supabase_key:
        return Finding("failed", "There is no key, so nothing is recorded.", "Set SUPABASE_SERVICE_ROLE_KEY.")
    if _is_public(key := settings.supabase_key.get_secret_value()):
        cure = "Set SUPABASE_SERVICE_ROLE_KEY to the project's secret key, or its service role key."
        return Finding("failed", "The key is the public one, which may write nothing.", cure)
    try:
        Supabase(settings.supabase_url, key).check()
    except EvomeshError as error:
        cure = "Check SUPABASE_URL and SUPABASE_SERVICE_ROLE_KEY, and apply the SQL in deploy/supabase/migrations."
        return Finding("failed", sentence(error), cure)
    return Finding("ok", f"{settings.supabase_url} takes the key, and has evomesh's tables.")


def _is_public(key: str) -> bool:
    """A read can't tell: row security answers such a key with no rows."""
    with suppress(ValueError, LookupError, TypeError):
        return bool(json.loads(base64.urlsafe_b64decode(key.split(".")[1] + "=="))["role"] == "anon")
    return key.startswith("sb_publishable_")
