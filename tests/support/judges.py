"""Scripts for a judge on an outside server."""

import json
import re

TOKENS = 18  # that the server reports for each call
REFUSAL = (400, {"error": {"message": "It broke."}})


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
