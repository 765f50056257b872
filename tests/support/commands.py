"""The `evomesh` command, run as users run it."""

import os
import re
import subprocess
import sys
import time
from random import Random

import psutil

from tests.support.broker import is_listening

EVOMESH = [sys.executable, "-m", "evomesh"]
PORTS = (4222, 8112, 8113, 8114, 8115, 8116, 8117)


def free_offset():
    # Below the ports that the system hands out by itself, and apart from another test run's.
    offsets = Random(os.getpid()).sample(range(2000, 22000, 10), 100)
    return next(offset for offset in offsets if not any(is_listening(port + offset) for port in PORTS))


def evomesh(*arguments, input=None, **settings):
    command = [*EVOMESH, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | settings, input=input, capture_output=True, text=True, timeout=200)


def wait_for_line(file, pattern, process):
    while not re.search(pattern, file.read_text()):
        assert process.poll() is None, file.read_text()
        time.sleep(0.05)


def alive(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if is_alive(process)]


class Up:
    """`evomesh up`, in the background."""

    def __init__(self, folder, *arguments, **settings):
        self.offset = free_offset()
        self.log = folder / "up.log"
        self.home = folder / ".evomesh"
        self.url = f"http://127.0.0.1:{8114 + self.offset}"
        self.nats_url = f"nats://127.0.0.1:{4222 + self.offset}"
        inherited = {
            key: value
            for key, value in os.environ.items()
            if not re.match("EVOMESH_|AGENTGYM_|NATS_|SUPABASE_|HF_ORG", key)
        }
        command = [*EVOMESH, "up", "--port-offset", str(self.offset), *arguments]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, cwd=folder, env=inherited | settings, stderr=log)
        wait_for_line(self.log, "evomesh is up", self.process)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()

    def __call__(self, *arguments, **options):
        return evomesh(*arguments, EVOMESH_URL=self.url, NATS_URL=self.nats_url, **options)

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def kill(self, *endings):
        victims = [child for child in self.children() if any(word.endswith(endings) for word in child.cmdline())]
        assert len(victims) == len(endings)
        for victim in victims:
            victim.kill()
