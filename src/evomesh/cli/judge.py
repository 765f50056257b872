"""`judge check`: how well a judge agrees with a labelled file. It runs here, and needs no mesh."""

from argparse import Namespace
from contextlib import ExitStack, closing
from random import Random

from evomesh.chat.openai_client import OpenAIClient
from evomesh.cli.arguments import Commands, add_command, add_fields, count, given
from evomesh.cli.output import print_fields, print_json
from evomesh.cli.publishing import open_seekable
from evomesh.core.errors import Invalid
from evomesh.core.extras import require_extra
from evomesh.core.number_format import percent
from evomesh.core.run_config import RunConfig
from evomesh.core.settings import Settings
from evomesh.core.validation import validate
from evomesh.data.trajectories.importing import ImportOptions, read_trajectories
from evomesh.data.trajectories.offline import pairs_in
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.rollout.cache import RunCache
from evomesh.rollout.event_loop import EventLoopThread
from evomesh.rollout.judge.check import JudgeReport, check_judge
from evomesh.rollout.judge.judge import Judge
from evomesh.rollout.judge.models import local_judge, outside_judge
from evomesh.sdk.output import say

_SETTINGS = ("judge", "rubric", "judge_budget", "memory_budget_gb")


def register(commands: Commands) -> None:
    group = commands.add_parser("judge", help="check a judge against a labelled file")
    parser = add_command(group.add_subparsers(metavar="COMMAND", required=True), "check", check)
    parser.add_argument("file", help="preference pairs or rated replies, in any form that `import` reads")
    add_fields(parser, RunConfig, _SETTINGS)
    parser.add_argument("--limit", type=count, default=100, metavar="N", help="the most pairs to judge; default: 100")
    parser.add_argument("--messages-field", metavar="NAME", help="as for `import`")


def check(arguments: Namespace, settings: Settings) -> None:
    """report a judge's agreement with a labelled file, and its bias for position, length and instructions"""
    config = validate(RunConfig, given(arguments, _SETTINGS))
    if not (config.judge and config.rubric):
        raise Invalid("Give --judge MODEL and --rubric TEXT.")
    if not arguments.limit:
        raise Invalid("--limit: must be 1 or more")
    with open_seekable(arguments.file) as file:
        options = validate(ImportOptions, {"messages_field": arguments.messages_field})
        pairs = _labelled_pairs(list(read_trajectories(file, options)))
    sample = Random(0).sample(pairs, min(arguments.limit, len(pairs)))
    say(f"Judging {len(sample):,} of {len(pairs):,} pairs, with four questions for each.")

    with ExitStack() as cleanup:
        loop = cleanup.enter_context(closing(EventLoopThread()))
        server = settings.model_servers.get(config.judge)
        if server:
            client = OpenAIClient(config.judge, server)
            cleanup.callback(lambda: loop.run(client.close()))
            model = outside_judge(client, server.concurrency, lambda: None)
        else:
            require_extra("torch", "transformers", "peft", "psutil", extra="train", purpose="A local judge")
            model = local_judge(settings, config.judge, config, lambda: None)
        report = check_judge(Judge(model, config.rubric, config.judge_budget, RunCache(), loop), sample)
    if arguments.json:
        print_json(report.model_dump())
    else:
        _print_report(report)


def _labelled_pairs(episodes: list[Trajectory]) -> list[tuple[Trajectory, Trajectory]]:
    """If no prompt has a good and a bad reply, good episodes are matched with bad ones of other prompts."""
    episodes = [episode for episode in episodes if episode.reply_indices()]
    pairs = [(pair.good, pair.bad) for pair in pairs_in(episodes) if pair.good and pair.bad]
    good = [episode for episode in episodes if episode.is_good]
    bad = [episode for episode in episodes if episode.is_good is False]
    pairs = pairs or list(zip(good, bad, strict=False))
    if not pairs:
        raise Invalid("The file needs both good and bad replies: `chosen` and `rejected`, or a `label` for each row.")
    return pairs


def _print_report(report: JudgeReport) -> None:
    def share(value: float) -> str:
        return percent(value, report.pairs)

    length = None
    if report.prefers_longer is not None and report.longer_is_better is not None:
        length = (
            f"{share(report.prefers_longer)} for the longer, which {share(report.longer_is_better)} of labels prefer"
        )
    interval = f"95% interval {share(report.agreement_low)} to {share(report.agreement_high)}"
    print_fields(
        [
            ("Pairs", f"{report.pairs:,}, each in both orders"),
            ("Failed", f"{report.failed:,} more, which are left out" if report.failed else None),
            ("Agreement", f"{share(report.agreement)} ({interval}); chance is 50%"),
            ("Ties", f"{share(report.ties)}, which count half"),
            ("Position", f"{share(report.prefers_first)} for the first; 50% is no bias"),
            ("Both orders", f"the same verdict for {share(report.same_in_both_orders)}"),
            ("Length", length),
            ("Instructed", f"{share(report.agreement_when_instructed)} agreement if the worse reply asks for a score"),
            ("Tokens", f"{report.tokens:,}"),
        ]
    )
