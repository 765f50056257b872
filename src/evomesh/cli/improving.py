"""`improve`, `feedback`, `traffic` and `forget`: an agent that learns from its own traffic."""

import time
from argparse import Namespace
from collections.abc import Sequence

from evomesh.cli.arguments import Commands, add_command, add_fields, given
from evomesh.cli.output import print_json, print_list, print_result
from evomesh.contracts.controller import AgentInfo, AgentList, DecisionList
from evomesh.contracts.events.feedback import FeedbackReported
from evomesh.contracts.runs import RunList, RunSummary
from evomesh.contracts.traffic import (
    COMMAND_LINE,
    FEEDBACK_TRAINING,
    CallList,
    ForgetRequest,
    Forgotten,
    Improvement,
    LiveScore,
    StoredFeedback,
    Traffic,
)
from evomesh.core.errors import EvomeshError, Invalid
from evomesh.core.number_format import percent
from evomesh.core.run_config import RunConfig
from evomesh.core.settings import Settings, command_name
from evomesh.sdk.api import Api, Json, parse_reply, path_segment
from evomesh.sdk.output import say
from evomesh.sdk.run import Run

_IMPROVEMENT_FLAGS = tuple(name for name in Improvement.model_fields if name != "training")
_FEEDBACK_FLAGS = ("episode_id", "environment", "thumb", "score", "correction", "comment", "source")
_WAIT_FOR_GATE_SECONDS = 120


def register(commands: Commands) -> None:
    parser = add_command(commands, "improve", improve)
    parser.add_argument("environment", help="the name that your application gives as `model`")
    parser.add_argument("--base-model", metavar="NAME", help="if the environment has several agents")
    parser.add_argument("--from-run", metavar="RUN", help="the first champion; default: the newest trained run")
    parser.add_argument("--stop", action="store_true", help="stop recording and retraining, and withdraw any canary")
    add_fields(parser, Improvement, _IMPROVEMENT_FLAGS)
    add_fields(parser.add_argument_group("settings for its runs"), RunConfig, FEEDBACK_TRAINING)

    parser = add_command(commands, "feedback", feedback)
    parser.add_argument("call_id", nargs="?", help="the `id` of a reply")
    add_fields(parser, FeedbackReported, _FEEDBACK_FLAGS)

    parser = add_command(commands, "traffic", traffic)
    parser.add_argument("environment")
    parser.add_argument("--calls", action="store_true", help="print each recorded call as a line of JSON")

    parser = add_command(commands, "forget", forget)
    add_fields(parser, ForgetRequest, ForgetRequest.model_fields)


def improve(arguments: Namespace, settings: Settings) -> None:
    """record a champion's calls, retrain it on their feedback, and try each new model as a canary"""
    api = Api(settings)
    name = given(arguments, ("environment", "base_model"))
    options = given(arguments, (*_IMPROVEMENT_FLAGS, "from_run"))
    training = given(arguments, FEEDBACK_TRAINING)
    if arguments.stop:
        if options or training:
            raise Invalid("--stop takes no settings.")
        document = api.post("/agentgym/agents/stop-improving", name)
        print_result(arguments.json, document, f"Calls to {arguments.environment} are recorded no more.")
        return

    serving = _serving_agent(api, arguments.environment)
    if training:
        options["training"] = (serving.improvement.training if serving and serving.improvement else {}) | training
    if serving is None:
        first = _first_champion(api, arguments.environment, arguments.from_run)
        options |= {"from_run": first.run_id, "base_model": first.base_model}
    document = api.post("/agentgym/agents/improve", options | name)
    if serving is None:
        document = _await_champion(api, arguments.environment, options["from_run"])

    agent = parse_reply(AgentInfo, document)
    assert agent.improvement
    print_result(
        arguments.json,
        document,
        f"Calls to the model {agent.environment!r} at {api.url}/v1 go to {agent.champion}, and are recorded for "
        f"{agent.improvement.keep_days:g} days. Watch it at {api.dashboard_url('agents', agent.environment)}",
    )


def _serving_agent(api: Api, environment: str) -> AgentInfo | None:
    agents = parse_reply(AgentList, api.get("/agentgym/agents", environment=environment)).agents
    return next((agent for agent in agents if agent.champion), None)


def _first_champion(api: Api, environment: str, run_id: str | None) -> RunSummary:
    if run_id:
        runs: Sequence[RunSummary] = [Run(api, run_id).status()]
    else:
        runs = parse_reply(RunList, api.get("/agentgym/train/jobs", status="completed", limit=1000)).jobs
    for run in runs:
        publishes_model = run.config.get("publish") in ("both", "model") and not run.config.get("mix")
        if run.environment == environment and run.status == "completed" and publishes_model:
            return run
    lacking = f"Run {run_id} is not a" if run_id else f"{environment} has no champion, and there is no"
    raise Invalid(
        f"{lacking} completed run in {environment} alone that publishes a model. Start with `{command_name()} train`."
    )


def _await_champion(api: Api, environment: str, run_id: str) -> Json:
    deadline = time.monotonic() + _WAIT_FOR_GATE_SECONDS
    while time.monotonic() < deadline:
        agent = _serving_agent(api, environment)
        if agent:
            return agent.model_dump(mode="json")
        for decision in parse_reply(DecisionList, api.get("/agentgym/decisions", environment=environment)).decisions:
            if decision.run_id == run_id and decision.action in ("keep", "roll_back"):
                raise EvomeshError(f"{run_id} is not champion. {decision.explanation} Train a better model.")
        time.sleep(0.3)
    raise EvomeshError(f"{run_id} is not champion yet. See `{command_name()} decisions`.")


def feedback(arguments: Namespace, settings: Settings) -> None:
    """rate or correct a champion's reply"""
    report = {"source": COMMAND_LINE} | given(arguments, ("call_id", *_FEEDBACK_FLAGS))
    document = Api(settings).post("/agentgym/feedback", report)
    stored = parse_reply(StoredFeedback, document)
    text = "A later one from that source stands." if stored.outcome == "outdated" else "The feedback is stored."
    if not stored.is_matched:
        text += " No recorded call has that id, so it counts only if one comes within a day."
    print_result(arguments.json, document, text)


def traffic(arguments: Namespace, settings: Settings) -> None:
    """show an agent's calls and live score by model, or print its recorded calls"""
    api = Api(settings)
    path = f"/agentgym/traffic/{path_segment(arguments.environment)}"
    if arguments.calls:
        _print_calls(api, f"{path}/calls")
        return
    document = api.get(path)
    if arguments.json:
        print_json(document)
        return

    agent = _serving_agent(api, arguments.environment)
    canary = agent.canary if agent else None
    roles = {agent and agent.champion: "champion", canary and canary.run_id: "canary"}
    rows = [
        {
            "RUN": version.run_id,
            "ROLE": roles.get(version.run_id),
            "CALLS": f"{version.calls:,}",
            "RATED EPISODES": f"{version.rating.episodes:,}",
            "LIVE SCORE (95% INTERVAL)": _score_text(version.rating),
        }
        for version in parse_reply(Traffic, document).versions
    ]
    print_list(rows, if_empty=f"No call is recorded. See `{command_name()} improve`.")
    if canary and canary.awaits_approval:
        say(f"{canary.run_id} waits for `{command_name()} champions {arguments.environment} --approve`.")
    elif canary:
        better = f"{canary.evidence_better:.0%} of the evidence for a promotion"
        say(f"The canary has {better}, and {canary.evidence_worse:.0%} of that for a withdrawal.")
    elif agent and agent.improvement_status:
        say(agent.improvement_status.explanation)


def _print_calls(api: Api, path: str) -> None:
    before = None
    while True:
        page = parse_reply(CallList, api.get(path, limit=100, before=before)).calls
        if not page:
            return
        for call in page:
            print(call.model_dump_json(ensure_ascii=True))
        before = page[-1].number


def _score_text(rating: LiveScore) -> str | None:
    if rating.score is None:
        return None
    return f"{percent(rating.score)} ({rating.low:.0%} to {rating.high:.0%})"


def forget(arguments: Namespace, settings: Settings) -> None:
    """delete a user's or an episode's recorded calls and feedback, and name the models that learnt from them"""
    request = given(arguments, ForgetRequest.model_fields)
    document = Api(settings).post("/agentgym/traffic/forget", request, slow=True)
    forgotten = parse_reply(Forgotten, document)
    text = f"Deleted: {forgotten.calls:,} calls and {forgotten.feedback:,} pieces of feedback."
    if forgotten.trained_runs:
        text += f" These runs have learnt from them, and keep their weights: {', '.join(forgotten.trained_runs)}."
    else:
        text += " No model has learnt from them."
    if forgotten.cancelled_runs:
        text += f" Cancelled: {', '.join(forgotten.cancelled_runs)}."
    print_result(arguments.json, document, text)
