"""A run's replies to many prompts. Each is asked as the run's test asked it: greedily, and under its schema."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_exponential

from evomesh.contracts.environments import TaskForm
from evomesh.contracts.runs import RunStatus
from evomesh.core.errors import Conflict, Full, Invalid, Unavailable, located
from evomesh.core.hashing import digest
from evomesh.core.validation import refuse_unknown, without_none
from evomesh.data.task_files.frames import as_json_lines
from evomesh.data.task_files.prompts import Prompts, read_prompts
from evomesh.data.task_files.task_set import TaskRow
from evomesh.data.task_files.writing import TableWriter
from evomesh.sdk.api import Api, Json, parse_reply
from evomesh.sdk.options import PromptOptions
from evomesh.sdk.progress import progress_bar
from evomesh.sdk.task_files import read_bytes, read_options

CONCURRENCY = 32
_OUTAGE_SECONDS = 60

_Say = Callable[[str], None]


@dataclass(frozen=True)
class Reply:
    text: str | None = None
    is_cut_off: bool = False
    refusal: str | None = None


def predict_rows(api: Api, run: RunStatus, rows: Any, options: Mapping[str, Any], say: _Say | None) -> list[str | None]:
    """Without `say` it is quiet."""
    refuse_unknown(options, PromptOptions.__annotations__)
    data = read_bytes(rows) if isinstance(rows, str | os.PathLike) else _as_file(rows)
    prompts = _read(api, run, data, options, say or _ignore)
    replies = _replies(api, run, prompts, options, None, shows_progress=say is not None)
    _report(replies, say or _ignore)
    return [reply.text for reply in replies.values()]


def _as_file(rows: Any) -> bytes:
    is_sequence = isinstance(rows, list | tuple) or getattr(rows, "ndim", 0) == 1
    if is_sequence and not any(isinstance(row, Mapping) for row in rows):
        rows = [{"prompt": row} for row in rows]
    lines = as_json_lines(rows)
    # A file of one object may be a wrapper around the rows, so a lone row gets one of its own.
    return b'{"rows": [%b]}' % lines if lines.count(b"\n") == 1 else lines


def _ignore(_: str) -> None:
    pass


def predict_file(
    api: Api, run: RunStatus, path: str, output: Path, column: str, options: Mapping[str, Any], say: _Say
) -> Counter[str]:
    """Replies are kept beside `output` until it is written, so the same call goes on where it was stopped."""
    data = read_bytes(path)
    with located(path):
        prompts = _read(api, run, data, options, say)
        writer = TableWriter(data, prompts.options, column, output)
    journal = output.with_name(f"{output.name}.partial")
    replies = _replies(api, run, prompts, options, journal, shows_progress=True)
    whole = output.with_name(f".{output.name}.new")
    whole.write_bytes(writer.with_replies({place: reply.text for place, reply in replies.items()}))
    whole.replace(output)
    journal.unlink()
    for note in writer.notes:
        say(note)
    return _report(replies, say)


def _read(api: Api, run: RunStatus, data: bytes, options: Mapping[str, Any], say: _Say) -> Prompts:
    if run.status != "completed":  # or its weights would change between two rows
        raise Conflict(f"Run {run.run_id} is {run.status}, and only a completed run has its final model.")
    version = run.task_versions.get(run.environment)
    form = parse_reply(TaskForm, api.get(f"/internal/task-forms/{version}")) if version else TaskForm()
    prompts = read_prompts(data, read_options(without_none(options)), form)
    for note in prompts.notes:
        say(note)
    if not form.is_single_turn:
        say("Warning: the run did not get its prompts straight from a task file. Each row must be a whole prompt.")
    if run.config.get("worked_examples"):
        say("Warning: the run was tested with worked examples in its prompts, which these prompts lack.")
    return prompts


def _replies(
    api: Api,
    run: RunStatus,
    prompts: Prompts,
    options: Mapping[str, Any],
    journal: Path | None,
    *,
    shows_progress: bool,
) -> dict[str, Reply]:
    """By the place of each record, in order. Equal prompts are asked once."""
    requests = {}
    keys = {}
    for place, row in prompts.rows.items():
        if row:
            request = _request(run, row, options.get("max_new_tokens"))
            keys[place] = digest(run.id, request)
            requests[keys[place]] = request

    replies = dict(_read_journal(journal)) if journal and journal.exists() else {}
    missing = [key for key in requests if key not in replies]
    pool = ThreadPoolExecutor(options.get("concurrency") or CONCURRENCY)
    try:
        with (
            journal.open("a", encoding="utf-8", buffering=1) if journal else nullcontext() as file,
            progress_bar() if shows_progress else nullcontext() as bar,
        ):
            if bar is not None:
                bar.total = len(requests)
                bar.update(len(requests) - len(missing))
            asked = {pool.submit(_ask, api, requests[key]): key for key in missing}
            for answered in as_completed(asked):
                key = asked[answered]
                replies[key] = answered.result()
                if file and not replies[key].refusal:
                    # The line break goes first, since a kill may have cut the last line short.
                    file.write(f"\n{json.dumps([key, asdict(replies[key])])}\n")
                if bar is not None:
                    bar.update()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return {place: replies[keys[place]] if place in keys else Reply() for place in prompts.rows}


def _request(run: RunStatus, row: TaskRow, max_new_tokens: int | None) -> Json:
    request: Json = {"model": run.run_id, "messages": row.messages, "temperature": 0, "max_tokens": max_new_tokens}
    if row.json_schema:
        request["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": row.json_schema},
        }
    return request


def _ask(api: Api, request: Json) -> Reply:
    retrying = Retrying(
        retry=retry_if_exception_type((Unavailable, Full)),
        wait=wait_exponential(0.25, max=4),
        stop=stop_after_delay(_OUTAGE_SECONDS),
        reraise=True,
    )
    try:
        choice = retrying(api.post, "/v1/chat/completions", request, slow=True)["choices"][0]
    except Invalid as error:  # of this row, such as a prompt that is too long
        return Reply(refusal=str(error))
    return Reply(choice["message"]["content"] or "", is_cut_off=choice["finish_reason"] == "length")


def _read_journal(path: Path) -> Iterator[tuple[str, Reply]]:
    for line in path.read_bytes().splitlines():
        with suppress(ValueError, TypeError):
            key, reply = json.loads(line)
            yield key, Reply(**reply)


def _report(replies: Mapping[str, Reply], say: _Say) -> Counter[str]:
    empty = [place for place, reply in replies.items() if reply == Reply()]
    refused = [place for place, reply in replies.items() if reply.refusal]
    cut_off = [place for place, reply in replies.items() if reply.is_cut_off]
    if empty:
        say(f"Rows without a prompt have no reply: {len(empty):,}, such as {empty[0]}.")
    if cut_off:
        say(f"Replies that were cut off: {len(cut_off):,}, such as {cut_off[0]}. See --max-new-tokens.")
    if refused:
        first = refused[0]
        say(f"Rows that were refused have no reply: {len(refused):,}, such as {first}. {replies[first].refusal}")
    return Counter(rows=len(replies), empty=len(empty), cut_off=len(cut_off), refused=len(refused))
