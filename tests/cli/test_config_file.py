"""`--config FILE`, as far as the request that a command would send."""

from pathlib import Path

import pytest

from evomesh.cli.main import parser
from evomesh.core.errors import Invalid
from evomesh.core.settings import load_settings
from evomesh.sdk.api import Api


class Sent(Exception):
    pass


@pytest.fixture
def sent(monkeypatch, tmp_path):
    def stop(_, *request):
        raise Sent(request[-1])

    def run(text, command, *flags):
        Path("run.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        arguments = parser().parse_args([command, "--config", "run.yaml", *flags])
        with pytest.raises(Sent) as request:
            arguments.command(arguments, load_settings())
        return request.value.args[0]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Api, "post", stop)
    return run


RUN = """
environment: fetch
run-id: mine
learning_rate: 3e-4
steps: 1e2
merge: true
seed: 7
kl_coef:
system_prompt: no
reward_weights: {turns: -0.5}
trigger_reason: nightly
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_holds_a_request_and_a_flag_wins(sent, encoding):
    assert sent(RUN.replace("\n", "\r\n").encode(encoding), "train", "--no-merge", "--seed", "0") == {
        "environment": "fetch",
        "training_run_id": "mine",
        "learning_rate": 0.0003,
        "steps": 100,
        "merge": False,
        "seed": 0,
        "system_prompt": "no",
        "reward_weights": {"turns": -0.5},
        "trigger_reason": "nightly",
    }


def test_the_other_commands_take_one_too(sent):
    assert sent("eval_tasks: 9", "eval", "fetch") == {"algorithm": "baseline", "environment": "fetch", "eval_tasks": 9}
    nested = "environment: fetch\ntarget: 0.9\ntraining:\n  batch_size: 8"
    for command in ("evolve", "watch"):
        expected = {"environment": "fetch", "target": 0.9, "training": {"batch_size": 8}}
        assert sent(nested, command) == sent(nested.replace("training:\n  ", ""), command) == expected


def test_paths_start_at_the_file(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("q,a\nfrom the file,1\n")
    (tmp_path / "b.csv").write_text("q,a\nfrom the flag,2\n")
    (tmp_path / "run.yaml").write_text("tasks: a.csv\nprompt_column: q\nanswer_column: a")
    for flags, expected in (([], "from the file"), (["--tasks", str(tmp_path / "b.csv")], "from the flag")):
        arguments = parser().parse_args(["train", "--dry-run", "--config", str(tmp_path / "run.yaml"), *flags])
        arguments.command(arguments, load_settings())
        (line,) = capsys.readouterr().out.splitlines()
        assert expected in line


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rat: 1", "run.yaml: learning_rat: unknown key; the nearest known one is learning_rate"),
        ("steps: many", "steps: input should be a valid integer"),
        ("merge: yes", "merge: input should be a valid boolean"),
        ("algorithm: gpro", "algorithm: input should be 'grpo'"),
        ("detach: true", "detach: unknown key"),
        ("steps: 1\nsteps: 2", 'duplicate key "steps"'),
        ("batch_size: 1\nbatch-size: 2", "batch-size: it is set twice"),
        ("steps: 1\n\tseed: 2", "not YAML: .* line 2"),
        ("seed: !!python/name:os.getcwd", "not YAML"),
        ("- steps", "it must hold settings"),
    ],
)
def test_a_mistake_is_named(sent, text, message):
    with pytest.raises(Invalid, match=message):
        sent(text, "train", "fetch")
