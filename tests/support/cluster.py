"""What several machines share: a real S3 server, and NATS on three nodes."""

import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory
from uuid import uuid4

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.broker import Broker, free_port

S3_KEYS = {"AWS_ACCESS_KEY_ID": "tests", "AWS_SECRET_ACCESS_KEY": "the-stores-own-secret"}


class S3:
    def __init__(self, url, process):
        self.url, self.process = url, process
        config = Config(retries={"total_max_attempts": 1}, proxies={})
        self.client = boto3.client(
            "s3", "us-east-1", endpoint_url=url, config=config, **{k.lower(): v for k, v in S3_KEYS.items()}
        )

    def settings(self):
        """For a store of its own."""
        return S3_KEYS | {"EVOMESH_ARTIFACTS": f"s3://tests/{uuid4().hex}/", "AWS_ENDPOINT_URL": self.url}


@contextmanager
def seaweed():
    if not (program := shutil.which("weed")):
        pytest.skip("SeaweedFS (`weed`) is not installed.")
    ports = {
        name: free_port()
        for part in ("master", "volume", "filer", "s3")
        for name in (f"{part}.port", f"{part}.port.grpc")
    }
    flags = [f"-{name}={port}" for name, port in ports.items()]
    flags += [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3.port.iceberg=0",
        "-master.raftHashicorp",
        "-volume.minFreeSpace=0",
    ]
    with TemporaryDirectory() as folder:
        command = [program, "server", "-s3", f"-dir={folder}", "-master.volumeSizeLimitMB=64", *flags]
        process = subprocess.Popen(
            command, cwd=folder, env=S3_KEYS, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        try:
            server, deadline = S3(f"http://127.0.0.1:{ports['s3.port']}", process), time.monotonic() + 120
            while True:
                assert (process.poll(), time.monotonic() < deadline) == (None, True)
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
    nodes, ports = {name: Broker(program, folder / name) for name in "abc"}, [free_port() for _ in range(3)]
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
