"""The table of a card's scores."""

from evomesh.contracts.breakdown import Breakdown
from evomesh.contracts.events.payloads import Gate
from evomesh.contracts.runs import RunRecord
from evomesh.core.number_format import percent
from evomesh.core.run_metrics import METRICS, Metric, mixed_environments, score_text
from evomesh.core.statistics import wilson
from hf_publisher.cards.markdown import literal, table


def scores_table(gate: Gate, run: RunRecord) -> str:
    metric = gate.metric
    names = METRICS[metric]
    rows = [_row(metric, "Starting", gate.baseline, gate.tasks), _row(metric, "Trained", gate.trained, gate.tasks)]
    breakdown = run.breakdown
    if breakdown and metric == "success_rate":
        rows.insert(0, _row(metric, _trivial_guess(breakdown, gate), breakdown.trivial_success_rate, breakdown.tasks))
    fitness = (run.result.fitness_metrics or {}) if run.result else {}
    others = {
        "warm_start_score": "After imitating the teacher",
        "teacher_score": f"The teacher, `{run.config.teacher}`",
    }
    if metric == run.metric and fitness.get("eval_tasks") == gate.tasks:
        rows += [_row(metric, label, fitness[name], gate.tasks) for name, label in others.items() if name in fitness]
    for environment in mixed_environments(metric, fitness):
        tasks = fitness[f"eval_tasks/{environment}"]
        for model, name in (("Starting", names.before), ("Trained", names.after)):
            label = f"{model}, on the {tasks:,.0f} of `{environment}`"
            rows.append(_row(metric, label, fitness[f"{name}/{environment}"], tasks))

    header = ["Model", f"{names.title} on {gate.tasks:,} test tasks"]
    if metric == "success_rate":
        header.append("95% interval")
    return table(header, rows)


def _trivial_guess(breakdown: Breakdown, gate: Gate) -> str:
    label = "Always the commonest training answer"
    if not breakdown.trivial_guess.endswith("…"):  # half a secret would not have been recognised
        label += f", {literal(breakdown.trivial_guess)}"
    if breakdown.tasks != gate.tasks:  # the gate counts only the tasks that both models were tested on
        label += f" (on {breakdown.tasks:,} tasks)"
    return label


def _row(metric: Metric, name: str, score: float, tasks: float) -> list[str]:
    if metric != "success_rate":
        return [name, score_text(metric, score)]
    low, high = wilson(score, max(tasks, 1))
    return [name, _with_decimal(score), f"{_with_decimal(low)} to {_with_decimal(high)}"]


def _with_decimal(rate: float) -> str:
    """Also at 0 and 1, so that a column's figures line up."""
    return f"{rate:.1%}" if rate in (0, 1) else percent(rate)
