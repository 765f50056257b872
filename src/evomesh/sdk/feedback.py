"""Reporting feedback from an application."""

from functools import cache
from typing import Any, Literal

from evomesh.contracts.events.feedback import FeedbackReported
from evomesh.core.settings import load_settings
from evomesh.core.validation import validate, without_none
from evomesh.sdk.api import Api


def report_feedback(
    call_id: str | None = None,
    *,
    episode_id: str | None = None,
    environment: str | None = None,
    thumb: Literal["up", "down"] | None = None,
    score: float | None = None,
    correction: str | dict[str, Any] | None = None,
    comment: str | None = None,
    source: str | None = None,
    url: str | None = None,
) -> None:
    """Say how good a reply or an episode was. It returns once the mesh has stored that, and may be repeated.

    `call_id` is the reply's `id`. The mesh is at `url` or `EVOMESH_URL`, and its token is `EVOMESH_API_TOKEN`.
    """
    fields = {
        "call_id": call_id,
        "episode_id": episode_id,
        "environment": environment,
        "thumb": thumb,
        "score": score,
        "correction": correction,
        "comment": comment,
        "source": source,
    }
    report = validate(FeedbackReported, without_none(fields))
    _api(url).post("/agentgym/feedback", report.as_sent())


@cache
def _api(url: str | None) -> Api:
    settings = load_settings()
    return Api(settings.model_copy(update={"url": url}) if url else settings)
