"""What several machines share: a real S3 server, and NATS on three nodes."""

import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from random import sample
from tempfile import TemporaryDirectory
from uuid import uuid4

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.broker import Broker, is_listening

S3_KEYS = {"AWS_ACCESS_KEY_ID": "tests", "AWS_SECRET_ACCESS_KEY": "the-stores-own-secret"}


def quiet_ports(count):
    """Below those that the system hands out by itself, which could be taken before a slow server binds them."""
    return [port for port in sample(range(30_200, 32_700), 10 * count) if not is_listening(port)][:count]


class S3:
    def __init__(self, url, process):
        self.url = url
        self.process = process
        config = Config(retries={"total_max_attempts": 1}, proxies={})
        self.client = boto3.client(
            "s3", "us-east-1", endpoint_url=url, config=config, **{k.lower(): v for k, v in S3_KEYS.items()}
        )

    def settings(self):
        """For a store of its own."""
        return S3_KEYS | {"EVOMESH_ARTIFACTS": f"s3://tests/{uuid4().hex}/", "AWS_ENDPOINT_URL": self.url}


@contextmanager
def seaweed():
    program = shutil.which("weed")
    if not program:
        pytest.skip("SeaweedFS (`weed`) is not installed.")
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, quiet_ports(len(names)), strict=True))
    flags = [f"-{name}={port}" for name, port in ports.items()]
    flags += [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3.port.iceberg=0",
        "-master.raftHashicorp",
        "-volume.minFreeSpace=0",
    ]
    with TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        command = [program, "server", "-s3", f"-dir={folder}", "-master.volumeSizeLimitMB=64", *flags]
        process = subprocess.Popen(command, cwd=folder, env=S3_KEYS, stdout=subprocess.DEVNULL, stderr=log)
        try:
            server = S3(f"http://127.0.0.1:{ports['s3.port']}", process)
            deadline = time.monotonic() + 60
            while True:
                assert process.poll() is None, Path(log.name).read_text()[-2000:]
                assert time.monotonic() < deadline, Path(log.name).read_text()[-2000:]
                with suppress(BotoCoreError, ClientError):
                    server.client.create_bucket(Bucket="tests")
                with suppress(BotoCoreError, ClientError):
                    server.client.put_object(Bucket="tests", Key="ready", Body=b"yes")
                    break
                time.sleep(0.2)
            yield server
        finally:
            process.kill()
            process.wait()


@contextmanager
def nats_cluster(program, folder):
    nodes = {name: Broker(program, folder / name) for name in "abc"}
    ports = quiet_ports(3)
    routes = ",".join(f"nats://127.0.0.1:{port}" for port in ports)
    try:
        for (name, node), port in zip(nodes.items(), ports, strict=True):
            node.start(
                "--name", name, "--cluster_name", "test", "--cluster", f"nats://127.0.0.1:{port}", "--routes", routes
            )
        yield nodes
    finally:
        for node in nodes.values():
            if node.process:
                node.kill()
