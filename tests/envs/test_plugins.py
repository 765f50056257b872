"""Environments and scorers in Python, how they are found, and the check of their contract."""

import json
import re
import textwrap
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from evomesh.core.errors import Invalid, NotFound
from evomesh.core.run_config import RunConfig
from evomesh.core.settings import Settings
from evomesh.envs.catalog import Catalog
from evomesh.rollout.env_check import check
from evomesh.rollout.mixture import EnvironmentMixture
from tests.support.commands import evomesh
from tests.support.environments import heard, play, uploaded

ROOT = Path(__file__).parents[2]
ECHO = '''
import asyncio, random
from evomesh import Environment, Feedback, tool

class Sound(Environment):
    def tasks(self):
        return range(100)

    async def reset(self, task):
        self.task = task
        return f"Say {task}."

    async def step(self, reply):
        return Feedback("Heard.", reward=reply == str(self.task), done=True)

    def solution(self, task):
        return [str(task)]

class Echo(Sound):
    """Say it back."""
'''


@pytest.fixture
def catalog(tmp_path):
    return Catalog(Settings(EVOMESH_PLUGINS=tmp_path))


def write_plugin(methods=""):
    Path("echo.py").write_text(ECHO + textwrap.indent(textwrap.dedent(methods), "    "))


def open_mixture(catalog, name="echo", **config):
    return closing(EnvironmentMixture({name: catalog.load(name)}, RunConfig(**config)))


@pytest.mark.parametrize(
    ("methods", "problem"),
    [
        ("def broken(", r"can't be loaded. SyntaxError.*echo.py, line 21"),
        ("import nowhere", r"No module named 'nowhere' \(echo.py, line 21\)"),
        ("def __init__(self, size): pass", "missing 1 required positional argument"),
        ("step = Environment.step", "neither a `step` method nor one marked with @tool"),
        ("max_new_tokens = 0", "max_new_tokens: input should be greater"),
        ("async def tasks(self): return [1, 2]", "`tasks` must be a plain method"),
        ("def tasks(self): return [{1}, {2}]", "A task must be what JSON can hold"),
        ("def tasks(self): return [1, 1]", "It takes two different tasks"),
        ("def tasks(self): return {'dev': [1, 2]}", "the key 'dev'"),
        ("def tasks(self): return [random.random() for _ in range(50)]", "Its tasks differ each time"),
        ("async def reset(self, task): pass", "On reset: `reset` must return a prompt, not None"),
        ("async def reset(self, task): return 'a', {}", "`reset` must return a text or chat messages"),
        ("async def reset(self, task): await asyncio.sleep(9)", r"On reset: no answer within 0.5 s"),
        ("async def reset(self, task): raise SystemExit", "On reset: SystemExit"),
        ("async def step(self, reply): return 'a', 1, True", "must return a Feedback, not"),
        ("async def step(self, reply): return Feedback(7)", "an observation must be a text, not 7"),
        ("async def step(self, reply): return Feedback(reward='1')", "a reward must be a finite number, not '1'"),
        ("async def step(self, reply): return Feedback(reward={'speed': 1})", "'speed' is not among its reward_w"),
        (
            "async def step(self, reply): int(reply)",
            r"""On the reply "I don't know.": ValueError.*\(echo.py, line 21""",
        ),
        ("async def step(self, reply): return Feedback(reward=0, done=True)", "own solution does not end in success"),
        ("def step(self, reply): return Feedback(reward=0.5, success=False, done=True)", "does not end in success"),
        ("async def close(self): self.missing", "On closing: AttributeError"),
        ("def solution(self, task): return [task]", "a reply must be a text, or a call"),
        ("@tool\ndef look(self, *places): pass", "Give each argument a name"),
        ("@tool\ndef share(self, among: int): return 1 / among", r"On the call share\({'among': 0}\): ZeroDivision"),
    ],
    ids=range(25),
)
def test_the_check_reports_a_broken_contract(catalog, methods, problem):
    write_plugin(methods)
    assert re.search(problem, "\n".join(check("echo", partial(catalog.load, "echo"), 0.5).problems))


@pytest.mark.parametrize(
    ("methods", "warning"),
    [
        ("def step(self, reply): return Feedback(success=True)", "makes no sense counts as a success"),
        (
            "def reset(self, task): self.task = task; return 'Guess.'\nsolution = Environment.solution",
            "look like training tasks",
        ),
        (
            "reward_weights = {'right': 1}; solution = Environment.solution; step = lambda *_: Feedback()",
            "no reward part task_success",
        ),
        (
            "def reset(self, task): self.task = task; return str(random.random())",
            "differs from one episode to the next",
        ),
    ],
    ids=range(4),
)
def test_the_check_warns(catalog, methods, warning):
    write_plugin(methods)
    report = check("echo", partial(catalog.load, "echo"), 5)
    assert report.problems == []
    assert [warning in text for text in report.warnings] == [True]


@pytest.mark.parametrize("name", ["fetch", "search", "vault"])
def test_what_is_shipped_passes_the_check(name):
    report = check(name, partial(Catalog(Settings(EVOMESH_PLUGINS=ROOT / "examples")).load, name), 5)
    assert report.problems == []
    assert report.warnings == []
    assert report.tasks["test"] > 500


def test_a_tool_may_not_take_the_name_of_a_method_that_is_called_anyway(catalog):
    write_plugin("@tool\ndef close(self, ticket: int): ...")
    assert "can't be named `close`" in check("echo", partial(catalog.load, "echo"), 5).problems[0]


def test_tools_are_described_checked_and_called(catalog):
    write_plugin('''
    @tool
    async def look(self, title: str, copy: int = 1):
        """Look it up."""
        return {"found": title * copy}

    @tool
    def finish(self):
        return Feedback("Bye.", reward=1, done=True)
    ''')
    with open_mixture(catalog) as echo:
        played = play(echo, ("look", {"title": 7, "copy": "2"}), ("look", {"titel": "a"}), ("lok", {}), ("finish", {}))
    assert played.tools[0]["function"] == {
        "name": "look",
        "description": "Look it up.",
        "parameters": {
            "type": "object",
            "properties": {"title": {"type": "string"}, "copy": {"default": 1, "type": "integer"}},
            "required": ["title"],
        },
    }
    assert heard(played) == [
        '{"found":"77"}',
        "Wrong arguments for look. title: required; titel: unknown key; the nearest known one is title",
        "There is no tool lok. The tools are: look, finish.",
        "Bye.",
    ]
    call_ids = {message["tool_calls"][0]["id"] for message in played.messages[1::2]}
    result_ids = {message["tool_call_id"] for message in played.messages[2::2]}
    assert len(call_ids & result_ids) == 4
    assert played.turn_rewards == [0, 0, 0, 1]
    assert played.success is True


def test_python_as_people_write_it(catalog):
    write_plugin("""
    import numpy, pandas, pydantic

    def tasks(self):
        return self.pandas.DataFrame({"goal": [(0, n) for n in self.numpy.arange(9)]})

    @tool
    @staticmethod
    def twice(number: int = pydantic.Field(description="Any.")):
        return Echo.numpy.int64(2 * number)
    """)
    with open_mixture(catalog) as echo:
        played = play(echo, ("twice", {"number": 4}))
    assert played.messages[0]["content"][:17] == "Say {'goal': (0, "
    assert heard(played) == ["8"]
    assert played.tools[0]["function"]["parameters"] == {
        "type": "object",
        "properties": {"number": {"description": "Any.", "type": "integer"}},
        "required": ["number"],
    }


def test_a_scorer_gets_every_column_and_needs_no_answer(tmp_path):
    Path("judge.py").write_text("class Verdict(dict): pass\ndef score(reply, task): return task['Must say'] in reply")
    environment = uploaded("prompt,Must say\nx,sun\ny,sun", plugins=tmp_path, scorer="judge")
    with closing(EnvironmentMixture({"mine": environment}, RunConfig())) as mine:
        assert [play(mine, text).success for text in ("sunny", "rain")] == [True, False]
    assert len(Catalog(Settings(EVOMESH_PLUGINS=tmp_path)).listing().environments) == 2


def test_a_system_prompt_and_worked_examples_open_every_prompt_and_are_not_trained_on(catalog):
    write_plugin("def tasks(self): return {'train': [1, 2, 3], 'validation': [4], 'test': [5]}")
    with open_mixture(catalog, system_prompt="Obey.", worked_examples=2, warm_start=1) as echo:
        (shown,) = echo.demonstrations(10, "seed")
    roles = [message["role"] for message in shown.messages]
    texts = [message["content"] for message in shown.messages]
    assert roles[:7] == ["system", *["user", "assistant"] * 3]
    assert texts[0] == "Obey."
    assert shown.reply_indices() == [6]
    assert sorted(zip(texts[1:7:2], texts[2:7:2], strict=True)) == [(f"Say {n}.", str(n)) for n in (1, 2, 3)]


def test_a_warm_start_without_solutions_is_refused(catalog):
    write_plugin("solution = Environment.solution")
    with pytest.raises(Invalid, match="need solutions, and echo has none"):
        open_mixture(catalog, warm_start=1)


def test_listing_runs_no_code_and_an_edit_needs_no_restart(catalog):
    write_plugin("max_new_tokens = 5")
    Path("_shared.py").write_text("class Helper(dict): pass")
    Path("boom.py").write_text('"""Loud."""\nraise SystemExit("boom")\nclass Boom(dict): pass')
    descriptions = {
        entry.name: entry.description for entry in catalog.listing().environments if entry.kind == "plug-in"
    }
    assert descriptions == {"boom": "Loud.", "echo": "Say it back."}
    assert catalog.load("echo").max_new_tokens == 5
    write_plugin("max_new_tokens = 6")
    assert catalog.load("echo").max_new_tokens == 6
    with pytest.raises(NotFound, match="Did you mean echo"):
        catalog.load("ecko")
    Path("echo.py").rename("fetch.py")
    with pytest.raises(Invalid, match=r"Two environments are named 'fetch' \(built-in and plug-in\)"):
        catalog.load("fetch")


def test_a_package_registers_by_entry_points(tmp_path, monkeypatch):
    Path("sounds.py").write_text(f"{ECHO}\nasync def near(reply, task): return 0.5")
    info = Path("sounds-1.0.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: sounds\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[evomesh.environments]\nloud = sounds:Echo\n[evomesh.scorers]\nnear = sounds:near"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with open_mixture(Catalog(Settings()), "loud") as loud:
        assert heard(play(loud, "hello")) == ["Heard."]
    with closing(EnvironmentMixture({"mine": uploaded("q,a\nx,1\ny,2", scorer="near")}, RunConfig())) as mine:
        assert play(mine, "3").reward == 0.5
        assert play(mine, "3").success is False


@pytest.mark.parametrize(
    ("body", "reward", "error"),
    [
        ("return reply[::-1] == task['answer']", 1, None),
        ("pass", None, "the scorer mirror must return a number, not None"),
        ("task['nothing']", 0, "KeyError: 'nothing' (mirror.py, line 1)"),
    ],
)
def test_a_scorer_in_the_plug_in_folder(tmp_path, body, reward, error):
    Path("mirror.py").write_text(f"def score(reply, task): {body}")
    environment = uploaded("q,a\nx,ab\ny,ab", plugins=tmp_path, scorer="mirror")
    with closing(EnvironmentMixture({"mine": environment}, RunConfig())) as mine:
        played = play(mine, "ba")
    assert played.reward == reward
    assert played.error == error


def test_the_commands_without_a_mesh():
    write_plugin("def step(self, reply): print('noise')")
    alone = {"EVOMESH_PLUGINS": ".", "EVOMESH_URL": "http://127.0.0.1:1"}
    assert re.search(r"^echo +plug-in +Say it back\.$", evomesh("envs", **alone).stdout, re.MULTILINE)
    checked = evomesh("envs", "--json", "check", "echo", **alone)
    assert checked.returncode == 1
    assert "must return a Feedback" in json.loads(checked.stdout)["problems"][0]
