"""The commands against a coordinator of another version."""

import json

import pytest

from evomesh.cli.main import parser
from evomesh.core.errors import EvomeshError
from evomesh.core.settings import Settings
from tests.support.web import website

GATE = {
    "passed": True,
    "reason": "Better.",
    "baseline": 0.25,
    "trained": 1,
    "tasks": 64,
    "p_value": 0.001,
    "level": 0.05,
    "overridden": False,
}
CHAMPION = {
    "number": 1,
    "environment": "fetch",
    "base_model": None,
    "run_id": "best",
    "status": "champion",
    "gate": GATE,
    "promoted_at": "2026-01-02T03:04:05.678Z",
    "repository": {"model_url": "file:///best", "destination": "local"},
    "repository_problem": None,
}


def list_champions(reply, *flags):
    def answer(request):
        document = reply if "champions" in request.path else {"agents": [], "count": 0}
        return 200, {}, json.dumps(document).encode()

    arguments = parser().parse_args(["champions", *flags])
    with website(answer) as url:
        arguments.command(arguments, Settings(EVOMESH_URL=url))


def test_unknown_fields_are_ignored_in_a_table_and_kept_in_json(capsys):
    newer = CHAMPION | {"canary": 0.1, "repository": CHAMPION["repository"] | {"mirror": "elsewhere"}}
    reply = {"champions": [newer], "count": 1, "next_page": None}
    list_champions(reply)
    assert "2026-01-02 03:04:05  file:///best" in capsys.readouterr().out
    list_champions(reply, "--json")
    assert capsys.readouterr().out == json.dumps(reply) + "\n"


def test_a_list_has_a_header_unless_it_is_empty(capsys):
    list_champions({"champions": [CHAMPION], "count": 1})
    header, row = capsys.readouterr().out.splitlines()
    assert header.index("RUN") == row.index("best")
    list_champions({"champions": [], "count": 0})
    printed = capsys.readouterr()
    assert not printed.out
    assert "There is no champion yet" in printed.err


def test_a_reply_that_lacks_a_field_gets_one_sentence():
    older = {name: value for name, value in CHAMPION.items() if name != "gate"}
    with pytest.raises(EvomeshError, match=r"champions\.0\.gate.*same version"):
        list_champions({"champions": [older], "count": 1})
