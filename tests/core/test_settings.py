import re
from pathlib import Path

import pytest
import yaml

from evomesh.core.errors import Invalid
from evomesh.core.settings import Settings, load_settings
from tests.support.broker import ROOT

NAMES = {field.alias for field in Settings.model_fields.values()}


def test_env_example_lists_every_setting_with_its_default():
    lines = re.findall(r"^# ([A-Z_]+=.*)$", (ROOT / "env.example").read_text(), re.MULTILINE)
    assert sorted(line.partition("=")[0] for line in lines) == sorted(NAMES)
    defaults = load_settings().model_dump()
    Path(".env").write_text("\n".join(lines))
    assert load_settings().model_dump() == defaults


def test_compose_passes_on_every_setting_that_it_does_not_fix():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"].values()
    broker_credentials = {name for name in NAMES if name.startswith("NATS_") and name != "NATS_URL"}
    fixed = {"EVOMESH_HOME", "EVOMESH_HOST", "EVOMESH_REPLICAS", "EVOMESH_TENSORBOARD_DIR"}
    of_trackers = {f"MLFLOW_TRACKING_{name}" for name in ("TOKEN", "USERNAME", "PASSWORD")}
    of_trackers |= {f"WANDB_{name}" for name in ("API_KEY", "BASE_URL", "ENTITY", "MODE")}
    passed = {name for service in services if "build" in service for name in service["environment"]}
    assert passed == (NAMES - fixed - broker_credentials) | of_trackers


@pytest.mark.parametrize(
    ("service", "package"),
    [
        ("evo-controller", "evo_controller"),
        ("rl-coordinator", "rl_coordinator"),
        ("hf-publisher", "hf_publisher"),
        ("worker", "rl_worker"),
        ("inference-server", "inference_server"),
    ],
)
def test_compose_passes_each_service_the_settings_that_its_code_reads(service, package):
    source = "".join(path.read_text() for path in (ROOT / "services" / package).rglob("*.py"))
    read = {field.alias for name, field in Settings.model_fields.items() if re.search(rf"settings\.{name}\b", source)}
    passed = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"][service]["environment"]
    folders = {"EVOMESH_HOME", "EVOMESH_PLUGINS", "EVOMESH_TENSORBOARD_DIR"}  # which the images fix
    assert read
    assert read - folders <= set(passed)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_dotenv_is_read_with_any_encoding_comments_and_windows_line_endings(encoding):
    lines = (
        "AGENTGYM_PLATEAU_WINDOW=7  # wider",
        "HF_TOKEN=  # yours",
        "NATS_URL=",
        "export LOG_LEVEL='trace'",
        "OTHER=é",
        "EVOMESH_MODEL_ALIASES= # none",
    )
    Path(".env").write_bytes("\r\n".join(lines).encode(encoding))
    settings = load_settings()
    assert settings.plateau_window == 7
    assert settings.hf_token is None
    assert settings.nats_url is None
    assert settings.log_level == "DEBUG"


def test_the_environment_wins_unless_it_is_empty(monkeypatch):
    Path(".env").write_text("EVOMESH_WIRE=bare\nAGENTGYM_PLATEAU_WINDOW=7")
    monkeypatch.setenv("EVOMESH_WIRE", "")
    monkeypatch.setenv("AGENTGYM_PLATEAU_WINDOW", "9")
    settings = load_settings()
    assert settings.wire == "bare"
    assert settings.plateau_window == 9


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("EVOMESH_WIRE", "xml"),
        ("EVOMESH_PORT", "0"),
        ("EVOMESH_HOME", "~nobody7/x"),
        ("EVOMESH_MODEL_ALIASES", '{"a": "~nobody7/x"}'),
        ("EVOMESH_MODEL_ALIASES", "{a"),
        ("AGENTGYM_BASE_MODEL", "/models/x"),
    ],
)
def test_a_wrong_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(Invalid, match=name):
        load_settings()


@pytest.mark.parametrize("line", ["HF_TOKEN secret", "HF_TOKEN='secret", "HF_TOKEN:secret", "=secret"])
def test_a_line_that_cannot_be_read_is_named_and_not_shown(line):
    Path(".env").write_text(f'# A comment\nPASSED_ON\nOTHER="two\nlines"\n\n\n{line}\nLOG_LEVEL=INFO\n')
    with pytest.raises(Invalid, match=r"line 7 of \.env") as raised:
        load_settings()
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("'#k9-long-enough'", "#k9-long-enough"),
        ("'a${x}b-long-enough'", "a${x}b-long-enough"),
        (r"'C:\new-long-enough'", r"C:\new-long-enough"),
        ("${FIRST}-long-enough", "one-long-enough"),
    ],
)
def test_a_value_is_read_as_it_was_meant(written, meant):
    Path(".env").write_text(f"FIRST=one\nEVOMESH_API_TOKEN={written}\n")
    assert load_settings().api_token.get_secret_value() == meant


@pytest.mark.parametrize(
    ("written", "reason"),
    [("a${x}b-long-enough", "a variable that is not set"), (r'"C:\new-long-enough"', "starts an escape")],
)
def test_an_ambiguous_value_is_refused(written, reason):
    Path(".env").write_text(f"EVOMESH_API_TOKEN={written}\n")
    with pytest.raises(Invalid, match=reason):
        load_settings()


def test_a_token_in_the_environment_may_start_with_a_hash(monkeypatch):
    monkeypatch.setenv("EVOMESH_API_TOKEN", "#k9-long-enough")
    assert load_settings().api_token.get_secret_value() == "#k9-long-enough"
