"""`doctor`: runs the checks side by side, and says how to mend what fails."""

import asyncio
from argparse import Namespace
from collections.abc import Callable
from functools import partial

from evomesh.cli.arguments import Commands, add_command
from evomesh.cli.checks.finding import Finding, sentence
from evomesh.cli.output import print_json, print_table
from evomesh.core.concurrency import in_thread
from evomesh.core.operator_secrets import redactor_for
from evomesh.core.settings import Settings

_PATIENCE_SECONDS = 90


def register(commands: Commands) -> None:
    add_command(commands, "doctor", doctor)


def doctor(arguments: Namespace, settings: Settings) -> int:
    """check the broker, the database, the store, the tokens, Supabase and the device, and say how to mend each"""
    from evomesh.cli.checks import (
        device,  # they load what the other commands can start without
        mesh,  # they load what the other commands can start without
        storage,  # they load what the other commands can start without
    )

    checks = {
        "broker": mesh.broker,
        "database": storage.database,
        "store": storage.store,
        "api_token": mesh.api_token,
        "hub_token": storage.hub_token,
        "supabase": storage.supabase,
        "device": device.device,
        "mesh": mesh.processes,
    }

    async def examine() -> list[Finding]:
        return await asyncio.gather(*(_try(partial(check, settings)) for check in checks.values()))

    found = [{"check": name} | one._asdict() for name, one in zip(checks, asyncio.run(examine()), strict=True)]
    found, well = redactor_for(settings).clean(found), all(one["status"] != "failed" for one in found)
    if arguments.json:
        print_json({"ok": well, "checks": found})
    else:
        lines = ([(one["check"], one["status"], one["detail"]), ("", "", one["cure"])] for one in found)
        print_table(line for pair in lines for line in pair if line[2])
    return 0 if well else 1


async def _try(check: Callable[[], Finding]) -> Finding:
    try:
        return await asyncio.wait_for(in_thread(check), _PATIENCE_SECONDS)
    except TimeoutError:
        return Finding("failed", f"No answer came in {_PATIENCE_SECONDS} s.", "Check its address, and any firewall.")
    except Exception as error:  # noqa: BLE001 (one check must not cost the others their say)
        return Finding("failed", f"{type(error).__name__}: {sentence(error)}", "Check its settings in env.example.")
