"""`eval --compare`: several runs and models on the same tasks, in one table."""

from argparse import Namespace

from evomesh.cli.output import Row, print_json, print_list
from evomesh.cli.run_request import RunRequest
from evomesh.contracts.comparison import ComparedRun, Comparison
from evomesh.core.errors import Invalid
from evomesh.core.run_metrics import METRICS, change_text, score_text
from evomesh.core.settings import Settings
from evomesh.sdk.api import parse_reply
from evomesh.sdk.client import Client


def compare(arguments: Namespace, settings: Settings) -> int:
    if arguments.detach or arguments.dry_run:
        raise Invalid("--compare waits for its tests, so not with --detach or --dry-run.")
    client = Client(settings.url)
    if not (arguments.environment or arguments.tasks or arguments.agent):
        arguments.environment = client.environment_of(arguments.compare)
    request = RunRequest(arguments, settings, training_run_id=arguments.training_run_id)
    requests = client.comparison_requests(arguments.compare, request.fields)
    with request.prepared(client) as fields:
        document = client.run_comparison(requests, fields)

    if arguments.json:
        print_json(document)
        return 0
    comparison = parse_reply(Comparison, document)
    print_list([_row(run, comparison.tasks) for run in comparison.runs], if_empty="")
    print(f"\nAll are on the same {comparison.tasks:,} tasks. The brackets hold 95% intervals.")
    if comparison.left_out:
        print(f"Tasks that not all could be tested on, as when one has trained on them: {comparison.left_out:,}.")
    if any(run.difference is None for run in comparison.runs[1:]):
        print("A loss compares only models of one base. For free text, give --judge and --rubric.")
    print("Latency is the median for one reply at a time. Tokens are the mean for a task, by each model's tokenizer.")
    return 0


def _row(run: ComparedRun, tasks: int) -> Row:
    score = score_text(run.metric, run.score, tasks)
    if run.interval:
        score += f" ({' to '.join(score_text(run.metric, end, tasks) for end in run.interval)})"
    difference = None if run.difference is None else change_text(run.metric, run.difference)
    if run.difference_interval:
        difference = f"{difference} ({' to '.join(change_text(run.metric, end) for end in run.difference_interval)})"
    return {
        "MODEL": run.model,
        "METRIC": METRICS[run.metric].title.lower(),
        "SCORE": score,
        "AGAINST THE FIRST": difference,
        "LATENCY": None if run.latency_seconds is None else f"{1000 * run.latency_seconds:,.0f} ms",
        "TOKENS IN": None if run.prompt_tokens is None else f"{run.prompt_tokens:,.0f}",
        "TOKENS OUT": None if run.completion_tokens is None else f"{run.completion_tokens:,.1f}",
        "TEST": run.run_id,
    }
