"""`gc`: making room in the artifact store."""

from argparse import Namespace

from evomesh.cli.arguments import Commands, add_command
from evomesh.cli.client import Client
from evomesh.cli.output import print_json, say
from evomesh.core.settings import Settings

_DAYS = 30
_SPARED = {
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
    about = f"only runs that ended so long ago; default: {_DAYS}, or 0 with --budget-gb"
    parser.add_argument("--older-than-days", type=float, metavar="DAYS", help=about)
    parser.add_argument("--budget-gb", type=float, metavar="GB", help="stop once the artifacts take no more")
    parser.add_argument("--unverified", action="store_true", help="also runs whose publication is gone or damaged")
    parser.add_argument("--dry-run", action="store_true", help="only say what would go")


def collect(arguments: Namespace, settings: Settings) -> None:
    """delete old runs' checkpoints and trajectories; never a champion's, nor what is published"""
    days = _DAYS * (arguments.budget_gb is None) if arguments.older_than_days is None else arguments.older_than_days
    request = {"older_than_days": days, "budget_gb": arguments.budget_gb, "dry_run": arguments.dry_run}
    request["unverified"] = arguments.unverified
    report = Client(settings).post("/agentgym/gc", request, patient=True)
    if arguments.json:
        return print_json(report)
    for run_id in report["runs"]:
        print(run_id)
    for why, count in report["spared"].items():
        say(f"Spared, as {_SPARED[why]}: {count}.")
    freed, left = (f"{report[key] / 1e6:,.1f} MB" for key in ("bytes_freed", "bytes_left"))
    return say(
        f"{'Would free' if arguments.dry_run else 'Freed'} {freed}, leaving {left}. Runs: {len(report['runs'])}."
    )
