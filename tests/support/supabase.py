"""Supabase's own local server on a real PostgreSQL, behind a proxy that can misbehave."""

import json
import os
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import httpx2
import pytest

from tests.support.broker import ROOT, free_port, is_listening
from tests.support.web import website

[MIGRATION] = (ROOT / "deploy/supabase/migrations").iterdir()
KEY, PUBLIC_KEY = "sb_secret_" + "s" * 31, "sb_publishable_" + "p" * 31
_LITE = ROOT / "tests/supabase/node_modules/.bin/lite"
_CONFIG = """
[api]
port = {port}
[db]
driver = "postgres"
url = "{url}"
[auth]
enabled = true
jwt_secret = "{key}-{key}"
publishable_key = "{public_key}"
secret_key = "{key}"
"""


@contextmanager
def _listening(command, port, **options):
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, **options)
    try:
        while not is_listening(port):
            assert process.poll() is None, command
            time.sleep(0.02)
        yield
    finally:
        process.send_signal(2)  # which PostgreSQL takes for a fast shutdown
        process.wait()


class Postgres:
    def __init__(self, programs, port):
        self.programs, self.port = programs, port

    def url(self, database):
        return f"postgres://postgres@127.0.0.1:{self.port}/{database}"

    def fresh(self):
        """The address of a new database."""
        self.run(f"create database {(name := f'test_{uuid4().hex}')}")
        return self.url(name)

    def run(self, sql, database="postgres"):
        command = [self.programs / "psql", "-XAtq", "-v", "ON_ERROR_STOP=1", self.url(database)]
        done = subprocess.run(command, input=sql, capture_output=True, encoding="utf-8")
        assert done.returncode == 0, done.stderr
        return done.stdout

    def rows(self, query, database="postgres"):
        return json.loads(self.run(f"select coalesce(json_agg(found), '[]') from ({query}) found", database))


@contextmanager
def postgres():
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not initdb:
        pytest.skip("PostgreSQL's server programs are not installed.")
    programs, port = Path(initdb).resolve().parent, free_port()
    user = "nobody" if os.getuid() == 0 else None  # it refuses to run as root
    with TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        setup = [programs / "initdb", "-D", folder, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"]
        subprocess.run(setup, user=user, cwd="/", check=True, capture_output=True)
        serve = [programs / "postgres", "-D", folder, "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        with _listening(serve, port, user=user, cwd="/", stderr=subprocess.DEVNULL):
            while subprocess.run([programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]).returncode:
                time.sleep(0.05)
            yield Postgres(programs, port)


@contextmanager
def lite(database, folder):
    """Yields its address."""
    recent = ["node", "-e", "process.exit(util.styleText ? 0 : 1)"]
    if not (_LITE.exists() and shutil.which("node")) or subprocess.run(recent).returncode:
        pytest.skip("It needs Node 20.12 or later, and `npm install --prefix tests/supabase`.")
    shutil.copytree(MIGRATION.parent, folder / "supabase/migrations")
    config = _CONFIG.format(port=(port := free_port()), url=database.url("postgres"), key=KEY, public_key=PUBLIC_KEY)
    (folder / "supabase/config.toml").write_text(config)
    options = {"cwd": folder, "env": os.environ | {"DO_NOT_TRACK": "1"}}
    subprocess.run([_LITE, "migration", "up"], check=True, **options)
    with _listening([_LITE, "start", "--host", "127.0.0.1", "--no-admin"], port, **options):
        yield f"http://127.0.0.1:{port}"


class Proxy(ExitStack):
    """`meddle(request, forward)` stands between a request and its answer."""

    def __init__(self, target):
        super().__init__()
        self.meddle = lambda request, forward: forward()
        self._http = self.enter_context(httpx2.Client(base_url=target, trust_env=False, timeout=30))
        self.url = self.enter_context(website(lambda request: self.meddle(request, lambda: self._forward(request))))

    def _forward(self, request):
        headers = {name: value for name, value in request.headers.items() if name.lower() != "host"}
        answer = self._http.request(
            request.method, f"{request.path}?{request.query}", headers=headers, content=request.body
        )
        return answer.status_code, {"Content-Type": "application/json"}, answer.content
