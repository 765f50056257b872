"""When the client for an outside model server retries, and how long it waits."""

import asyncio
import json

import pytest

from evomesh.chat.openai_client import OpenAIClient
from evomesh.core.completions import ChatRequest, ChatRequestError
from evomesh.core.messages import text_message
from evomesh.core.model_servers import ModelServer
from tests.support.web import website

COMPLETION = (200, {}, json.dumps({"choices": [{"message": {"content": "Hello."}}]}).encode())


@pytest.fixture
def pauses(monkeypatch):
    """The seconds of each pause, which is recorded and skipped."""
    recorded = []
    real_sleep = asyncio.sleep

    async def sleep(seconds):
        if seconds:
            recorded.append(seconds)
        await real_sleep(0)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    return recorded


async def ask(responses):
    """Ask a server that takes each of its responses from the front of the list."""
    with website(lambda _: responses.pop(0)) as url:
        client = OpenAIClient("teacher", ModelServer(url=url))
        try:
            return await client.ask(ChatRequest(messages=[text_message("user", "Hi.")]), 0, 5)
        finally:
            await client.close()


async def test_an_outage_gets_five_attempts_with_exponential_backoff(pauses):
    responses = [(503, {}, b"Down.")] * 5 + [COMPLETION]
    with pytest.raises(ChatRequestError, match="teacher answered with HTTP 503: Down"):
        await ask(responses)
    assert responses == [COMPLETION]
    assert pauses == [0.5, 1, 2, 4]


@pytest.mark.parametrize(("retry_after", "expected"), [("7", [7]), ("3600", [60]), ("-1", []), ("tomorrow", [0.5])])
async def test_retry_after_replaces_the_backoff_within_bounds(pauses, retry_after, expected):
    completion = await ask([(429, {"Retry-After": retry_after}, b""), COMPLETION])
    assert completion.message["content"] == "Hello."
    assert pauses == expected


async def test_the_newer_name_of_the_token_limit_is_tried_at_once(pauses):
    completion = await ask([(400, {}, b"Use max_completion_tokens."), COMPLETION])
    assert completion.message["content"] == "Hello."
    assert pauses == []


async def test_a_refused_request_is_not_retried():
    with pytest.raises(ChatRequestError, match="HTTP 401"):
        await ask([(401, {}, b""), COMPLETION])
