"""`gc`: garbage collection in the artifact store."""

from argparse import Namespace

from evomesh.cli.arguments import Commands, add_command
from evomesh.cli.output import print_json
from evomesh.contracts.runs import GcReport, SparedBecause
from evomesh.core.settings import Settings
from evomesh.sdk.api import Api, parse_reply
from evomesh.sdk.output import say

_DEFAULT_DAYS = 30
_REASONS: dict[SparedBecause, str] = {
    "controller": "a champion's, or the controller's",
    "unpublished": "not yet published",
    "unverified": "not found whole where it was published (see `publish`, or --unverified)",
    "named_dataset": "in a named dataset",
    "imitated": "being imitated",
    "unlisted": "not yet listed",
    "unrecorded": "not yet in Supabase",
}


def register(commands: Commands) -> None:
    parser = add_command(commands, "gc", collect)
    parser.add_argument(
        "--older-than-days",
        type=float,
        metavar="DAYS",
        help=f"only runs that ended this long ago; default: {_DEFAULT_DAYS}, or 0 with --budget-gb",
    )
    parser.add_argument("--budget-gb", type=float, metavar="GB", help="stop once the artifacts fit in this")
    parser.add_argument("--unverified", action="store_true", help="also runs whose publication is gone or damaged")
    parser.add_argument("--dry-run", action="store_true", help="only say what would be deleted")


def collect(arguments: Namespace, settings: Settings) -> None:
    """delete old runs' checkpoints and trajectories; never a champion's, nor what is published"""
    days = arguments.older_than_days
    if days is None:
        days = _DEFAULT_DAYS if arguments.budget_gb is None else 0
    request = {
        "older_than_days": days,
        "budget_gb": arguments.budget_gb,
        "dry_run": arguments.dry_run,
        "unverified": arguments.unverified,
    }
    document = Api(settings).post("/agentgym/gc", request, slow=True)
    if arguments.json:
        print_json(document)
        return

    report = parse_reply(GcReport, document)
    for run_id in report.runs:
        print(run_id)
    for reason, count in report.spared.items():
        say(f"Spared, as {_REASONS[reason]}: {count}.")
    verb = "Would free" if arguments.dry_run else "Freed"
    freed_mb = report.bytes_freed / 1e6
    left_mb = report.bytes_left / 1e6
    say(f"{verb} {freed_mb:,.1f} MB, leaving {left_mb:,.1f} MB. Runs: {len(report.runs)}.")
