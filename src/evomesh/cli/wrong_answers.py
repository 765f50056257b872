"""A test beyond its score: accuracy by label in a run's summary, and `show RUN --wrong`."""

from argparse import ArgumentParser, Namespace
from typing import Any

from evomesh.cli.arguments import count
from evomesh.cli.client import Client
from evomesh.cli.output import percent, print_json, print_table, say
from evomesh.contracts.breakdown import LabelReport
from evomesh.core.text import shorten

_WORST_LABELS = 10
_COMMONEST = 5
_ANSWERS_SHOWN = 20
_LONGEST_TEXT = 500


def add_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("wrong answers")
    group.add_argument("--wrong", action="store_true", help="list the final test's, with prompt, answer and reply")
    group.add_argument("--label", help="only those whose expected answer is this")
    replies = group.add_mutually_exclusive_group()
    replies.add_argument("--predicted", metavar="LABEL", help="only those whose reply gives this label")
    replies.add_argument("--no-label", action="store_true", help="only those whose reply is no label")
    group.add_argument("--limit", type=count, metavar="N", help=f"default: {_ANSWERS_SHOWN}, or all with --json")


def are_asked_for(arguments: Namespace) -> bool:
    """A flag that narrows them implies --wrong."""
    return any((arguments.wrong, arguments.label, arguments.predicted, arguments.no_label, arguments.limit))


def print_wrong_answers(client: Client, arguments: Namespace) -> None:
    found = client.get(
        "/agentgym/trajectories/wrong",
        run_id=arguments.run,
        label=arguments.label,
        predicted=arguments.predicted,
        no_label=arguments.no_label,
        limit=arguments.limit or (None if arguments.json else _ANSWERS_SHOWN),
    )
    if arguments.json:
        print_json(found)
        return
    for answer in found["answers"]:
        print_table(_answer_rows(answer, found["has_labels"]))
        print(flush=True)

    words = f"Wrong: {found['wrong']:,} of {found['tasks']:,} tasks."
    if found["matching"] < found["wrong"]:
        words += f" Matching: {found['matching']:,}."
    if len(found["answers"]) < found["matching"]:
        words += f" These are the first {len(found['answers']):,}; --limit {found['matching']} or --json gives all."
    say(words)


def _answer_rows(answer: dict[str, Any], has_labels: bool) -> list[tuple[str, str]]:
    reply = shorten(answer["reply"], _LONGEST_TEXT)
    if answer["unfinished"]:
        reply += "  (unfinished)"
    elif has_labels and answer["predicted"] is None:
        reply += "  (no label)"
    rows = [("Prompt", shorten(answer["prompt"] or answer["task_id"], _LONGEST_TEXT))]
    if answer["expected"] is not None:
        rows.append(("Expected", shorten(answer["expected"], _LONGEST_TEXT)))
    return [*rows, ("Reply", reply)]


def print_labels(report: LabelReport) -> None:
    tested = [score for score in report.scores if score.tasks]
    worst = tested[:_WORST_LABELS]
    title = "Accuracy by label, the worst first"
    if len(worst) < len(tested):
        title += f" ({len(worst)} of {len(tested)}; --json has all)"
    print(f"\n{title}")
    print_table(
        ("", score.label, percent(score.correct / score.tasks, score.tasks), f"{score.correct:,} of {score.tasks:,}")
        for score in worst
    )
    if report.confusions:
        print(f"\nCommonest confusions, expected -> predicted (replies with a wrong label: {report.confused:,})")
        print_table(
            ("", f"{one.count:,}", f"{one.expected} -> {one.predicted}") for one in report.confusions[:_COMMONEST]
        )
    if report.no_label:
        unfinished = f" ({report.unfinished:,} unfinished)" if report.unfinished else ""
        print(f"\nReplies that are no label: {report.no_label:,}{unfinished}")
        print_table(("", f"{one.count:,}", one.reply or "(empty)") for one in report.no_label_replies[:_COMMONEST])
