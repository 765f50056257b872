"""Supabase's own local server on a real PostgreSQL, behind a proxy that can misbehave."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import httpx2
import pytest

from tests.support.broker import ROOT, free_port
from tests.support.postgres import listening
from tests.support.web import website

[MIGRATION] = (ROOT / "deploy/supabase/migrations").iterdir()
KEY = "sb_secret_" + "s" * 31
PUBLIC_KEY = "sb_publishable_" + "p" * 31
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
def lite(database, folder):
    """Yields its address."""
    recent = ["node", "-e", "process.exit(util.styleText ? 0 : 1)"]
    if not (_LITE.exists() and shutil.which("node")) or subprocess.run(recent).returncode:
        pytest.skip("It needs Node 20.12 or later, and `npm install --prefix tests/supabase`.")
    shutil.copytree(MIGRATION.parent, folder / "supabase/migrations")
    port = free_port()
    config = _CONFIG.format(port=port, url=database.url("postgres"), key=KEY, public_key=PUBLIC_KEY)
    (folder / "supabase/config.toml").write_text(config)
    options = {"cwd": folder, "env": os.environ | {"DO_NOT_TRACK": "1"}}
    subprocess.run([_LITE, "migration", "up"], check=True, **options)
    with listening([_LITE, "start", "--host", "127.0.0.1", "--no-admin"], port, **options):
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
