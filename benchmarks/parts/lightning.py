"""Agent Lightning's side, run by the Python of its own environment: STORE_URL ROLLOUTS AT_A_TIME SPANS.

It takes the fastest way that its store offers: rollouts are claimed in batches, and a rollout's spans go in one OTLP
request with their sequence numbers set. Its runner, tracer and heartbeats are left out.
"""

import asyncio
import json
import os
import sys
import time
from typing import Any

import aiohttp
from agentlightning.store.client_server import LightningStoreClient
from agentlightning.types import EnqueueRolloutRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def otlp_batch(rollout: Any, spans: int) -> bytes:
    request = ExportTraceServiceRequest()
    trace = os.urandom(16)
    group = request.resource_spans.add()
    for name, value in (("rollout_id", rollout.rollout_id), ("attempt_id", rollout.attempt.attempt_id)):
        group.resource.attributes.add(key=f"agentlightning.{name}").value.string_value = value
    scope = group.scope_spans.add()
    for number in range(spans):
        times = dict.fromkeys(("start_time_unix_nano", "end_time_unix_nano"), time.time_ns())
        span = scope.spans.add(name="step", trace_id=trace, span_id=os.urandom(8), **times)
        span.attributes.add(key="number").value.int_value = number
        span.attributes.add(key="note").value.string_value = "x" * 100
        span.attributes.add(key="agentlightning.span_sequence_id").value.int_value = number + 1
    return request.SerializeToString()


async def main(url: str, rollouts: int, at_a_time: int, spans: int) -> None:
    store = LightningStoreClient(url)
    playing = set[asyncio.Task[None]]()
    left = rollouts
    for start in range(0, rollouts, 500):
        numbers = range(start, min(start + 500, rollouts))
        await store.enqueue_many_rollouts([EnqueueRolloutRequest(input=number) for number in numbers])

    async def play(rollout: Any) -> None:
        headers = {"Content-Type": "application/x-protobuf"}
        async with http.post(store.otlp_traces_endpoint(), data=otlp_batch(rollout, spans), headers=headers) as reply:
            reply.raise_for_status()
        await store.update_attempt(rollout.rollout_id, rollout.attempt.attempt_id, status="succeeded")

    async with aiohttp.ClientSession() as http:
        started = time.monotonic()
        while left or playing:
            claimed = await store.dequeue_many_rollouts(limit=min(left, at_a_time - len(playing)))
            playing |= {asyncio.create_task(play(rollout)) for rollout in claimed}
            left -= len(claimed)
            ended, playing = await asyncio.wait(playing, return_when=asyncio.FIRST_COMPLETED)
            for task in ended:
                task.result()
        seconds = time.monotonic() - started
    succeeded = (await store.query_rollouts(status_in=["succeeded"], limit=1)).total
    print(json.dumps({"seconds": seconds, "succeeded": succeeded, "spans": (await store.statistics())["total_spans"]}))
    await store.close()


asyncio.run(main(sys.argv[1], *map(int, sys.argv[2:])))
