"""The part of a card that says where the model goes wrong: labels, confusions, and how to list the wrong answers."""

from collections.abc import Sequence

from evomesh.contracts.breakdown import Breakdown, LabelReport, ReplyCount
from evomesh.core.number_format import percent
from evomesh.core.redaction import Redactor
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.gate.breakdown import excerpt
from hf_publisher.cards.markdown import code_block, literal, table

_MAX_LABELS = 15
_MAX_ROWS = 10
# The test after training comes last in the split. Its `step` can't tell it apart, since that may be 0 too.
_WRONG_EPISODES = """\
from datasets import load_dataset

episodes = load_dataset("{dataset}", split="test[-{episodes}:]")  # the test after training
for episode in episodes:
    if episode["success"] is False:
        print(episode["task"], "->", episode["final_output"])"""


def redact_breakdown(breakdown: Breakdown, episodes: Sequence[Trajectory], redactor: Redactor) -> Breakdown:
    """Replies are redacted in full and together with the episodes, since an excerpt may not look like a secret."""
    outputs = [episode.final_output or "" for episode in episodes]
    full_replies = {excerpt(output): output for output in outputs}
    restored = breakdown.model_copy(deep=True)
    for quoted in _quoted_replies(restored):
        quoted.reply = full_replies.get(quoted.reply, quoted.reply)

    context = [episode.model_dump(include={"task", "messages"}) for episode in episodes]
    cleaned, _ = redactor.clean([restored.model_dump(), context])
    redacted = Breakdown.model_validate(cleaned)
    for quoted in _quoted_replies(redacted):
        quoted.reply = excerpt(quoted.reply)
    return redacted


def _quoted_replies(breakdown: Breakdown) -> list[ReplyCount]:
    return breakdown.labels.no_label_replies if breakdown.labels else []


def label_sections(report: LabelReport) -> list[str]:
    tested = [score for score in report.scores if score.tasks]
    worst = tested[:_MAX_LABELS]
    rows = [
        [literal(score.label), percent(score.correct / score.tasks, score.tasks), f"{score.correct} of {score.tasks}"]
        for score in worst
    ]
    paragraphs = [
        "### Accuracy by label",
        f"The worst {len(worst)} of {len(tested)} labels." if len(worst) < len(tested) else "The worst first.",
        table(["Label", "Accuracy", "Right"], rows),
    ]
    if report.confused:
        rows = [[literal(pair.expected), literal(pair.predicted), f"{pair.count:,}"] for pair in report.confusions]
        paragraphs += [
            "### Commonest confusions",
            f"Replies with a wrong label: {report.confused:,}.",
            table(["Expected", "Predicted", "Tasks"], rows[:_MAX_ROWS]),
        ]
    if report.no_label:
        unfinished = f", with {report.unfinished:,} unfinished" if report.unfinished else ""
        rows = [[literal(quoted.reply), f"{quoted.count:,}"] for quoted in report.no_label_replies]
        paragraphs += ["### Replies that are no label", f"{report.no_label:,} in all{unfinished}."]
        if rows:
            paragraphs.append(table(["Commonest replies", "Tasks"], rows[:_MAX_ROWS]))
    return paragraphs


def wrong_answers_section(run_id: str, episodes: Sequence[Trajectory], dataset: str | None) -> list[str]:
    """`dataset` is what `load_dataset` takes, if the episodes are published."""
    wrong = sum(episode.success is False for episode in episodes)
    if not wrong:
        return []
    scored = sum(episode.success is not None for episode in episodes)
    summary = f"It failed {wrong:,} of the {scored:,} test tasks."
    command = f"Where it was trained, `evomesh show {run_id} --wrong` lists them."
    if dataset is None:
        return ["## Wrong answers", f"{summary} {command}"]
    snippet = _WRONG_EPISODES.format(dataset=dataset, episodes=len(episodes))
    where = ", if you run it in this folder" if dataset.startswith(".") else ""
    return [
        "## Wrong answers",
        f"{summary} This prints them from the dataset{where}:",
        code_block("python", snippet),
        command,
    ]
