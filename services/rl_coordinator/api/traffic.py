"""The routes for an agent's recorded calls and their feedback."""

from fastapi import APIRouter

from evomesh.contracts.events.feedback import FeedbackReported
from evomesh.contracts.traffic import CallList, CallsQuery, ForgetRequest, Forgotten, StoredFeedback, Traffic
from evomesh.core.validation import validate
from evomesh.infra.service.bodies import Body, openapi_body
from rl_coordinator.traffic.manager import TrafficManager


def router(manager: TrafficManager) -> APIRouter:
    routes = APIRouter(prefix="/agentgym")

    @routes.post("/feedback", openapi_extra=openapi_body(FeedbackReported))
    async def report_feedback(body: Body) -> StoredFeedback:
        """The same as the event `feedback.reported`. Once this answers, the feedback is stored."""
        return await manager.report(validate(FeedbackReported, body))

    @routes.post("/traffic/forget", openapi_extra=openapi_body(ForgetRequest))
    async def forget(body: Body) -> Forgotten:
        """Delete a user's or an episode's calls and feedback, and name the runs that learnt from them."""
        return await manager.forget(validate(ForgetRequest, body))

    @routes.get("/traffic/{environment}")
    async def traffic(environment: str) -> Traffic:
        """Calls and live score by model, and the worst calls."""
        return await manager.overview(validate(CallsQuery, {"environment": environment}).environment)

    @routes.get("/traffic/{environment}/calls")
    async def recorded_calls(environment: str, limit: int = 50, before: int | None = None) -> CallList:
        """The newest first, each with its feedback."""
        query = validate(CallsQuery, {"environment": environment, "limit": limit, "before": before})
        return await manager.list_calls(query)

    return routes
