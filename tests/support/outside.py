"""A model on an outside server, whose replies a test writes."""

import json
import re
import threading
from contextlib import contextmanager
from types import SimpleNamespace

from tests.support.web import website


@contextmanager
def outside_model(reply):
    """`reply(request's body)` gives the text, or a status to fail with. The model notes all that it is asked."""
    model = SimpleNamespace(reply=reply, requests=[], running=0, most_running=0)
    lock = threading.Lock()

    def answer(request):
        body = json.loads(request.body)
        with lock:
            model.requests.append(body)
            model.running += 1
            model.most_running = max(model.most_running, model.running)
        text = model.reply(body)
        with lock:
            model.running -= 1
        if isinstance(text, int):
            return text, {}, json.dumps({"error": {"message": "It broke."}}).encode()
        if isinstance(text, tuple):
            return text[0], {}, json.dumps({"error": {"message": text[1]}}).encode()
        choices = [{"message": {"content": text}, "finish_reason": "stop"}]
        return (
            200,
            {},
            json.dumps({"choices": choices, "usage": {"prompt_tokens": 90, "completion_tokens": 10}}).encode(),
        )

    with website(answer) as url:
        model.url = f"{url}/v1"
        yield model


def episodes_shown(body):
    """What a judge is shown, by label."""
    lines = re.findall(r"^Episode (\w): (.*)$", body["messages"][-1]["content"], re.MULTILINE)
    return {label: json.loads(line) for label, line in lines}


def judging(score):
    """A judge that gives each episode `score(its replies)`."""

    def reply(body):
        marks = {}
        for label, entries in episodes_shown(body).items():
            replies = [entry["assistant"] for entry in entries if "assistant" in entry]
            marks[label] = {"reason": f"It said <b>{replies[0]}</b>.", "score": score(replies)}
        return json.dumps(marks)

    return reply
