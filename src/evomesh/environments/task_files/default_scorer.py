"""Which scorer suits a file's answers."""

from statistics import median

from evomesh.environments.task_files.layout import Options
from evomesh.environments.task_files.notation import is_number, plain_numbers
from evomesh.environments.task_files.scorers import answers, as_reply, is_worked_out, misfit
from evomesh.environments.task_files.stored import Row
from evomesh.environments.task_files.tables import Table
from evomesh.errors import Invalid
from evomesh.text import shorten

_LONG_ANSWER = 200


def settle_answers(rows: dict[str, Row], table: Table, options: Options) -> str:
    """Choose the scorer, and write numbers plainly for it."""
    every = [one for row in rows.values() for one in answers(row.answer)]
    if options.scorer in (None, "number") and all(isinstance(row.answer, str) for row in rows.values()):
        cells = [(place, row.answer) for place, row in rows.items()]
        every = plain_numbers(cells, table.separator or ",", options.decimal_mark) or every
        if changed := [(text, number) for (_, text), number in zip(cells, every, strict=True) if text != number]:
            text, number = max(changed, key=lambda pair: len(pair[0]) - len(pair[1]))
            table.notes.append(
                f"Answers are read as numbers, {text!r} as {number}. If they are none, give --scorer exact."
            )
        for row, number in zip(rows.values(), every, strict=True):
            row.answer = number
    numeric = all(isinstance(one, str) and (is_number(one) or is_worked_out(one)) for one in every)
    scorer = options.scorer or ("number" if numeric else "exact")
    for place, row in rows.items():
        if reason := misfit(scorer, row.answer):
            raise Invalid(
                f"{place}: the answer {shorten(repr(row.answer), 60)} {reason}, so `{scorer}` can't score it."
            )
    if scorer == "exact" and median(len(as_reply(row.answer)) for row in rows.values()) > _LONG_ANSWER:
        table.notes.append("The answers are long, and a model will hardly match one exactly. See --scorer.")
    return scorer
