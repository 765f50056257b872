#!/usr/bin/env python3
"""Checks a running stack from outside: Prometheus sees every process, and one bare event ends in published weights.

It needs only Python. It trains a real run, which takes a few minutes.
"""

import argparse
import json
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener
from uuid import uuid4

JOBS = {"evo-controller", "rl-coordinator", "hf-publisher", "worker", "inference-server"}
RUN_ID = f"check-{uuid4().hex[:8]}"
REQUEST = json.dumps({"environment": "fetch", "training_run_id": RUN_ID}).encode()


def get(url: str) -> Any:
    with build_opener(ProxyHandler({})).open(url, timeout=10) as response:
        return json.load(response)


def check_prometheus(url: str) -> None:
    deadline = time.monotonic() + 60  # it may not have scraped yet
    while True:
        samples = get(f"{url}/api/v1/query?query=up")["data"]["result"]
        down = {sample["metric"]["job"] for sample in samples if sample["value"][1] != "1"}
        up = {sample["metric"]["job"] for sample in samples} - down
        missing = JOBS - up
        if not missing:
            print(f"Prometheus shows as up: {', '.join(sorted(JOBS))}")
            return
        if time.monotonic() > deadline:
            sys.exit(f"Prometheus does not show as up: {', '.join(sorted(missing))}")
        time.sleep(2)


def request_and_listen(url: str, timeout: float) -> Iterator[tuple[str, dict[str, Any]]]:
    """Send the event in NATS's text protocol, and yield each subject and payload that follows."""
    address = urlsplit(url)
    deadline = time.monotonic() + timeout
    if address.password:
        login = {"user": address.username, "pass": address.password}
    else:
        login = {"auth_token": address.username}
    with (
        socket.create_connection((address.hostname, address.port or 4222), 10) as broker,
        broker.makefile("rb") as lines,
    ):
        broker.sendall(b"CONNECT %b\r\nSUB agentgym.> 1\r\n" % json.dumps({"verbose": False, **login}).encode())
        broker.sendall(b"PUB agentgym.train.requested.v1 %d\r\n%b\r\n" % (len(REQUEST), REQUEST))
        while True:
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                raise TimeoutError
            broker.settimeout(seconds_left)
            line = lines.readline()
            if not line or line.startswith(b"-ERR"):
                sys.exit(f"NATS closed the connection: {line.decode().strip()}")
            if line.startswith(b"PING"):
                broker.sendall(b"PONG\r\n")
            elif line.startswith(b"MSG"):
                _, subject, *_, size = line.split()
                try:
                    event = json.loads(lines.read(int(size) + 2))
                    yield subject.decode(), dict(event.get("payload", event))
                except (ValueError, TypeError, AttributeError):
                    continue  # someone else's broken message


def check_run(nats: str, timeout: float) -> None:
    for subject, payload in request_and_listen(nats, timeout):
        if payload.get("training_run_id") != RUN_ID:
            continue
        print(subject, RUN_ID, payload.get("step", ""), flush=True)
        if "reason" in payload:
            sys.exit(f"The run ended without weights: {payload['reason']}")
        if subject == "agentgym.model.published.v1":
            if not payload.get("model_url"):
                sys.exit(f"No weights were published: {payload['gate']['reason']}")
            print(f"Weights are published at {payload['model_url']}. {payload['gate']['reason']}")
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--nats", default="nats://127.0.0.1:4222", help="the broker")
    parser.add_argument("--coordinator", default="http://127.0.0.1:8114", help="the coordinator")
    parser.add_argument("--prometheus", default="http://127.0.0.1:9090", help="Prometheus, or '' for a stack without")
    parser.add_argument("--timeout", type=float, default=1200, help="seconds for the run")
    arguments = parser.parse_args()
    try:
        health = get(f"{arguments.coordinator}/healthz")
        print(f"The coordinator is {health['status']}")
        if arguments.prometheus:
            check_prometheus(arguments.prometheus)
        check_run(arguments.nats, arguments.timeout)
    except TimeoutError:
        sys.exit("No weights were published in time.")
    except OSError as error:
        sys.exit(f"The stack does not answer: {error}")


if __name__ == "__main__":
    main()
