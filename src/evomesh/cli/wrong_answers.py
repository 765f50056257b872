"""`show RUN --wrong`: the wrong answers of a run's final test."""

from argparse import ArgumentParser, Namespace

from evomesh.cli.arguments import count
from evomesh.cli.output import print_json, print_table
from evomesh.contracts.trajectories import WrongAnswer, WrongAnswerList
from evomesh.core.text import shorten
from evomesh.sdk.api import Api, parse_reply
from evomesh.sdk.output import say

_DEFAULT_LIMIT = 20
_MAX_TEXT_LENGTH = 500


def add_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("wrong answers")
    group.add_argument("--wrong", action="store_true", help="list the final test's, with prompt, answer and reply")
    group.add_argument("--label", help="only those whose expected answer is this")
    replies = group.add_mutually_exclusive_group()
    replies.add_argument("--predicted", metavar="LABEL", help="only those whose reply gives this label")
    replies.add_argument("--no-label", action="store_true", help="only those whose reply is no label")
    group.add_argument("--limit", type=count, metavar="N", help=f"default: {_DEFAULT_LIMIT}, or all with --json")


def are_requested(arguments: Namespace) -> bool:
    """Any filter implies --wrong."""
    return any((arguments.wrong, arguments.label, arguments.predicted, arguments.no_label, arguments.limit))


def print_wrong_answers(api: Api, arguments: Namespace) -> None:
    default_limit = None if arguments.json else _DEFAULT_LIMIT
    document = api.get(
        "/agentgym/trajectories/wrong",
        run_id=arguments.run,
        label=arguments.label,
        predicted=arguments.predicted,
        no_label=arguments.no_label,
        limit=arguments.limit or default_limit,
    )
    if arguments.json:
        print_json(document)
        return
    listing = parse_reply(WrongAnswerList, document)
    for answer in listing.answers:
        print_table(_answer_rows(answer, listing.has_labels))
        print(flush=True)

    totals = f"Wrong: {listing.wrong:,} of {listing.tasks:,} tasks."
    if listing.matching < listing.wrong:
        totals += f" Matching: {listing.matching:,}."
    if len(listing.answers) < listing.matching:
        totals += f" These are the first {len(listing.answers):,}; --limit {listing.matching} or --json gives all."
    say(totals)


def _answer_rows(answer: WrongAnswer, has_labels: bool) -> list[tuple[str, str]]:
    reply = shorten(answer.reply, _MAX_TEXT_LENGTH)
    if answer.unfinished:
        reply += "  (unfinished)"
    elif has_labels and answer.predicted is None:
        reply += "  (no label)"
    rows = [("Prompt", shorten(answer.prompt or answer.task_id, _MAX_TEXT_LENGTH))]
    if answer.last_prompt:
        rows.append(("Last prompt", shorten(answer.last_prompt, _MAX_TEXT_LENGTH)))
    if answer.expected is not None:
        rows.append(("Expected", shorten(answer.expected, _MAX_TEXT_LENGTH)))
    rows.append(("Reply", reply))
    return rows
