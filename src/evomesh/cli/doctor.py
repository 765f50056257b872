"""`doctor`: runs the checks concurrently, and says how to fix what fails."""

import asyncio
from argparse import Namespace
from collections.abc import Callable
from functools import partial

from evomesh.cli.arguments import Commands, add_command
from evomesh.cli.checks import device, mesh, storage
from evomesh.cli.checks.finding import Finding, sentence
from evomesh.cli.output import print_json, print_table
from evomesh.core.concurrency import in_thread
from evomesh.core.operator_secrets import redactor_for
from evomesh.core.settings import Settings

Check = Callable[[Settings], Finding]

_CHECKS: dict[str, Check] = {
    "broker": mesh.broker,
    "database": storage.database,
    "store": storage.store,
    "api_token": mesh.api_token,
    "hub_token": storage.hub_token,
    "supabase": storage.supabase,
    "device": device.device,
    "mesh": mesh.processes,
}
_TIMEOUT_SECONDS = 90


def register(commands: Commands) -> None:
    add_command(commands, "doctor", doctor)


def doctor(arguments: Namespace, settings: Settings) -> int:
    """check the broker, the database, the store, the tokens, Supabase and the device, and say how to fix each"""
    findings = asyncio.run(_run_checks(settings))
    ok = all(finding.status != "failed" for finding in findings)
    reports = [
        {"check": name, "status": finding.status, "detail": finding.detail, "cure": finding.fix}
        for name, finding in zip(_CHECKS, findings, strict=True)
    ]
    reports = redactor_for(settings).clean(reports)
    if arguments.json:
        print_json({"ok": ok, "checks": reports})
    else:
        rows = []
        for report in reports:
            rows.append((report["check"], report["status"], report["detail"]))
            if report["cure"]:
                rows.append(("", "", report["cure"]))
        print_table(rows)
    return 0 if ok else 1


async def _run_checks(settings: Settings) -> list[Finding]:
    return await asyncio.gather(*(_run_check(check, settings) for check in _CHECKS.values()))


async def _run_check(check: Check, settings: Settings) -> Finding:
    try:
        return await asyncio.wait_for(in_thread(partial(check, settings)), _TIMEOUT_SECONDS)
    except TimeoutError:
        return Finding("failed", f"No answer came in {_TIMEOUT_SECONDS} s.", "Check its address, and any firewall.")
    except Exception as error:  # noqa: BLE001 (a check that crashes must not hide the others' findings)
        return Finding("failed", f"{type(error).__name__}: {sentence(error)}", "Check its settings in env.example.")
