"""A real PostgreSQL server."""

import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import pytest

from tests.support.broker import free_port, is_listening


@contextmanager
def listening(command, port, **options):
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
        self.programs = programs
        self.port = port

    def url(self, database):
        return f"postgres://postgres@127.0.0.1:{self.port}/{database}"

    def fresh(self):
        """The address of a new database."""
        name = f"test_{uuid4().hex}"
        self.run(f"create database {name}")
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
    programs = Path(initdb).resolve().parent
    port = free_port()
    user = "nobody" if os.getuid() == 0 else None  # it refuses to run as root
    with TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        setup = [programs / "initdb", "-D", folder, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"]
        subprocess.run(setup, user=user, cwd="/", check=True, capture_output=True)
        serve = [programs / "postgres", "-D", folder, "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        with listening(serve, port, user=user, cwd="/", stderr=subprocess.DEVNULL):
            while subprocess.run([programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]).returncode:
                time.sleep(0.05)
            yield Postgres(programs, port)
