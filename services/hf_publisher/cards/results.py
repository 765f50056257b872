"""The part of a card that gives the gate's verdict, and says how the scores were measured."""

from evomesh.core.run_metrics import METRICS
from evomesh.core.tasks import CONSTRAINTS
from hf_publisher.cards.error_analysis import label_sections
from hf_publisher.cards.markdown import code_block
from hf_publisher.cards.scores import scores_table
from hf_publisher.cards.trained_run import PICTURE, TrainedRun, steps_taken


def _judge_note(trained: TrainedRun) -> list[str]:
    config = trained.run.config
    if not trained.is_model_judged:
        return []
    if trained.gate.metric == "win_rate":
        how = "It compared the two models' episodes of each task in both orders. A tie counts half."
    else:
        how = "It rated each episode by itself, which gave the reward part `judge`."
    return [
        f"**The score is model-judged, by `{config.judge}`.** {how} Its rubric:",
        code_block("text", config.rubric or ""),
    ]


def _constraint_note(trained: TrainedRun) -> list[str]:
    constraints = [each for episode in trained.test_episodes for each in episode.metadata.get(CONSTRAINTS, ())]
    parameters = sorted({f"`{name}`" for constraint in constraints for name in constraint})
    if not parameters:
        return []
    return [
        f"**The model was tested under a schema**, which {' and '.join(parameters)} enforced while sampling. The "
        "scores hold only where a runtime enforces it too, and plain `generate()` does not."
    ]


def results_section(trained: TrainedRun) -> list[str]:
    gate = trained.gate
    breakdown = trained.run.breakdown
    verdict = "**The model passed the gate.**" if gate.passed else "**The model did not pass the gate.**"
    if gate.overridden:
        verdict += " **The operator overrode the gate, and published it all the same.**"
    if gate.metric == "loss":
        method = "A task's loss is the mean negative log-probability of its answer's tokens. Lower is better."
    elif gate.metric == "preference_accuracy":
        method = (
            "It is the share of held-out pairs whose better side has gained more probability than the worse one, "
            "relative to the starting model, which therefore has 50%. It does not measure the model's own replies."
        )
    elif trained.single_turn:
        method = "Both were evaluated with greedy decoding."
    else:
        method = f"Both were evaluated with greedy decoding, for at most {trained.run.config.horizon} turns."
    paragraphs = [
        "## Results",
        f"{verdict} {gate.reason} {method}",
        *_judge_note(trained),
        *_constraint_note(trained),
        scores_table(gate, trained.run),
        *_checkpoint(trained),
        f"![{METRICS[gate.metric].title} by step, and on held-out tasks before and after]({PICTURE})",
    ]
    if breakdown and breakdown.labels:
        paragraphs += label_sections(breakdown.labels)
    return paragraphs


def _checkpoint(trained: TrainedRun) -> list[str]:
    taken = steps_taken(trained.run)
    planned = trained.run.config.planned_steps
    sentences = []
    if planned and taken < planned:
        sentences.append(f"Training stopped early, after {taken} of {planned} steps.")
    best_step = trained.setup.best_step
    if best_step is not None:
        which = f"of step {best_step} of {taken}" if best_step else "that this run resumed from"
        sentences.append(f"The trained model is the checkpoint {which}, which was the best on validation tasks.")
    return [" ".join(sentences)] if sentences else []
