"""The part of a card that says where the model goes wrong: labels, confusions, and the way to the wrong answers."""

from collections.abc import Sequence

from evomesh.contracts.breakdown import Breakdown, LabelReport
from evomesh.core.number_format import percent
from evomesh.core.redaction import Redactor
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.gate.breakdown import excerpt
from hf_publisher.cards.markdown import code_block, literal, table

_WORST_LABELS = 15
_COMMONEST = 10
# The test after training comes last in the split. Its `step` can't tell it apart, since that may be 0 too.
_WRONG_EPISODES = """\
from datasets import load_dataset

episodes = load_dataset("{dataset}", split="test[-{episodes}:]")  # the test after training
for episode in episodes:
    if episode["success"] is False:
        print(episode["task"], "->", episode["final_output"])"""


def redact_breakdown(breakdown: Breakdown, tested: Sequence[Trajectory], redactor: Redactor) -> Breakdown:
    """Its texts are cleaned whole, and beside the episodes: an excerpt may hide that it is a secret."""
    whole = {excerpt(episode.final_output or ""): episode.final_output or "" for episode in tested}
    restored = breakdown.model_copy(deep=True)
    for one in restored.labels.no_label_replies if restored.labels else []:
        one.reply = whole.get(one.reply, one.reply)

    context = [episode.model_dump(include={"task", "messages"}) for episode in tested]
    cleaned = Breakdown.model_validate(redactor.clean([restored.model_dump(), context])[0])
    for one in cleaned.labels.no_label_replies if cleaned.labels else []:
        one.reply = excerpt(one.reply)
    return cleaned


def label_sections(report: LabelReport) -> list[str]:
    tested = [score for score in report.scores if score.tasks]
    worst = tested[:_WORST_LABELS]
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
        rows = [[literal(one.expected), literal(one.predicted), f"{one.count:,}"] for one in report.confusions]
        paragraphs += [
            "### Commonest confusions",
            f"Replies with a wrong label: {report.confused:,}.",
            table(["Expected", "Predicted", "Tasks"], rows[:_COMMONEST]),
        ]
    if report.no_label:
        unfinished = f", with {report.unfinished:,} unfinished" if report.unfinished else ""
        rows = [[literal(one.reply), f"{one.count:,}"] for one in report.no_label_replies]
        paragraphs += ["### Replies that are no label", f"{report.no_label:,} in all{unfinished}."]
        if rows:
            paragraphs.append(table(["Commonest replies", "Tasks"], rows[:_COMMONEST]))
    return paragraphs


def wrong_answers_section(run_id: str, tested: Sequence[Trajectory], dataset: str | None) -> list[str]:
    """`dataset` is what `load_dataset` takes, if the episodes are published."""
    wrong = sum(episode.success is False for episode in tested)
    if not wrong:
        return []
    scored = sum(episode.success is not None for episode in tested)
    words = f"It failed {wrong:,} of the {scored:,} test tasks."
    command = f"Where it was trained, `evomesh show {run_id} --wrong` lists them."
    if dataset is None:
        return ["## Wrong answers", f"{words} {command}"]
    snippet = _WRONG_EPISODES.format(dataset=dataset, episodes=len(tested))
    where = ", if you run it in this folder" if dataset.startswith(".") else ""
    return [
        "## Wrong answers",
        f"{words} This prints them from the dataset{where}:",
        code_block("python", snippet),
        command,
    ]
