"""The operator's settings, from the environment and `.env`. `env.example` describes each."""

import os
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, SecretStr, ValidationError, model_validator
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from evomesh.core.dotenv_file import read_dotenv
from evomesh.core.env_servers import EnvServers, ServerUrl, with_pmoves
from evomesh.core.errors import Invalid
from evomesh.core.logs import Format
from evomesh.core.model_servers import ModelServer
from evomesh.core.names import ModelName
from evomesh.core.run_config import RunConfig
from evomesh.core.validation import validate

Role = Literal["controller", "coordinator", "publisher", "worker"]
PORTS: dict[Role, int] = {"controller": 8113, "coordinator": 8114, "publisher": 8115, "worker": 8116}
NATS_PORT = 4222
_JSON_EXAMPLES = {
    "model_aliases": ("EVOMESH_MODEL_ALIASES", '{"mine": "/models/mine"}'),
    "model_servers": ("EVOMESH_MODEL_SERVERS", '{"teacher": {"url": "http://127.0.0.1:8000/v1"}}'),
    "env_servers": ("EVOMESH_ENV_SERVERS", '{"textcraft": "http://127.0.0.1:36001"}'),
}


def expand(path: Path) -> Path:
    if "\0" in str(path):
        raise ValueError("a path can't hold a NUL")
    try:
        return path.expanduser().absolute()
    except RuntimeError as error:
        raise ValueError(f"there is no home folder for {path.parts[0]}") from error


def command_name() -> str:
    """What the user typed to start us, for hints. `./run` passes its own name."""
    return shlex.quote(os.environ.get("_EVOMESH_COMMAND") or "evomesh")


def _project_url(url: str) -> str:
    """Supabase's client appends the path itself."""
    if not re.match(r"https?://[^/\s]", url := url.strip()):
        raise ValueError("must start with https:// or http://")
    return url.rstrip("/").removesuffix("/rest/v1")


def _brokers(urls: str) -> str:
    """Otherwise it could not connect, and the message would show a part of the password."""
    if "@" in urls and not all(
        re.fullmatch(r"(\w+://)?([^/?#]*@)?(\[.*\]|[^:/@]+)(:\d+)?(/[^@]*)?", one.strip()) for one in urls.split(",")
    ):
        raise ValueError("a password or token with one of / , ? # must go into NATS_PASSWORD or NATS_TOKEN")
    return urls


def _bucket(url: str) -> str:
    if not re.fullmatch(r"s3://[\w.-]+(/\S*)?", url := url.strip(), re.ASCII):
        raise ValueError("must be like s3://bucket/prefix. Unset it for a folder under EVOMESH_HOME")
    return url


def _fits_a_header(token: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]+", text := token.get_secret_value().strip()):
        raise ValueError("must be ASCII without spaces")
    return SecretStr(text)


def _webhook(url: SecretStr) -> SecretStr:
    if not re.fullmatch(r"https?://[^/\s]\S*", text := url.get_secret_value().strip()):
        raise ValueError("must start with https:// or http://")
    return SecretStr(text)


def _level(given: str) -> str:
    """Other programs read this variable too, and have other words."""
    return {"WARN": "WARNING", "TRACE": "DEBUG", "FATAL": "CRITICAL"}.get(given.upper(), given.upper())


def _words(given: Any) -> Any:
    return re.findall(r"[^\s,\[\]\"']+", given) if isinstance(given, str) else given


_Bucket = Annotated[str, AfterValidator(_bucket)]
_Token = Annotated[SecretStr, AfterValidator(_fits_a_header)]
_WebhookUrl = Annotated[SecretStr, AfterValidator(_webhook)]
_Words = Annotated[list[str], NoDecode, BeforeValidator(_words)]
_SUPABASE_KEYS = "SUPABASE_SERVICE_ROLE_KEY", "SUPABASE_SERVICE_KEY", "SUPABASE_KEY"
_SupabaseUrl = Annotated[str, AfterValidator(_project_url)]
_Folder = Annotated[Path, AfterValidator(expand)]
_Algorithm = Annotated[Literal["grpo", "rloo", "reinforce++", "ppo"], BeforeValidator(str.lower)]
_Weight = Annotated[float, Field(ge=-1e6, le=1e6)]
_Numbers = Annotated[
    list[int],
    NoDecode,
    BeforeValidator(lambda given: given.strip("[] ").split(",") if isinstance(given, str) else given),
]
_Level = Annotated[Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"], BeforeValidator(_level)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(extra="ignore", env_ignore_empty=True, frozen=True)

    nats_url: Annotated[str, AfterValidator(_brokers)] | None = Field(default=None, alias="NATS_URL")
    nats_token: SecretStr | None = Field(default=None, alias="NATS_TOKEN")
    nats_user: str | None = Field(default=None, alias="NATS_USER")
    nats_password: SecretStr | None = Field(default=None, alias="NATS_PASSWORD")
    nats_creds: _Folder | None = Field(default=None, alias="NATS_CREDS")
    nats_ca: _Folder | None = Field(default=None, alias="NATS_CA")
    nats_cert: _Folder | None = Field(default=None, alias="NATS_CERT")
    nats_key: _Folder | None = Field(default=None, alias="NATS_KEY")
    replicas: int | None = Field(default=None, ge=1, le=5, alias="EVOMESH_REPLICAS")
    url: str = Field(default=f"http://127.0.0.1:{PORTS['coordinator']}", alias="EVOMESH_URL")
    home: _Folder = Field(default=Path(".evomesh"), alias="EVOMESH_HOME")
    host: str = Field(default="127.0.0.1", alias="EVOMESH_HOST")
    port: int | None = Field(default=None, ge=1, le=65535, alias="EVOMESH_PORT")
    log_level: _Level = Field(default="INFO", alias="LOG_LEVEL")
    log_format: Format | None = Field(default=None, alias="EVOMESH_LOG_FORMAT")
    webhook_url: _WebhookUrl | None = Field(default=None, alias="EVOMESH_WEBHOOK_URL")
    wire: Literal["envelope", "bare"] = Field(default="envelope", alias="EVOMESH_WIRE")

    database_url: SecretStr | None = Field(default=None, alias="DATABASE_URL")
    database_schema: str | None = Field(
        default=None, pattern=r"^[a-z_][a-z0-9_]{0,62}$", alias="EVOMESH_DATABASE_SCHEMA"
    )
    database_is_shared: bool = Field(default=False, alias="EVOMESH_DATABASE_SHARED")
    artifacts_url: _Bucket | None = Field(default=None, alias="EVOMESH_ARTIFACTS")
    s3_endpoint: ServerUrl | None = Field(default=None, alias="AWS_ENDPOINT_URL")
    s3_region: str | None = Field(default=None, pattern=r"^[A-Za-z0-9-]+$", alias="AWS_REGION")
    s3_key_id: str | None = Field(default=None, alias="AWS_ACCESS_KEY_ID")
    s3_secret: SecretStr | None = Field(default=None, alias="AWS_SECRET_ACCESS_KEY")
    s3_session_token: SecretStr | None = Field(default=None, alias="AWS_SESSION_TOKEN")
    disk_budget_gb: float | None = Field(default=None, gt=0, le=10**9, alias="EVOMESH_DISK_BUDGET_GB")

    api_token: _Token | None = Field(default=None, alias="EVOMESH_API_TOKEN")
    private_network: bool = Field(default=False, alias="EVOMESH_PRIVATE_NETWORK")
    allowed_hosts: _Words = Field(default=[], alias="EVOMESH_ALLOWED_HOSTS")
    allowed_models: _Words = Field(default=[], alias="EVOMESH_ALLOWED_MODELS")
    max_queue: int = Field(default=20_000, ge=1, le=10**9, alias="EVOMESH_MAX_QUEUE")
    max_import_gb: float = Field(default=10, gt=0, le=10**6, alias="EVOMESH_MAX_IMPORT_GB")

    base_model: ModelName | None = Field(default=None, alias="AGENTGYM_BASE_MODEL")
    model_aliases: dict[ModelName, _Folder] = Field(default={}, alias="EVOMESH_MODEL_ALIASES")
    model_servers: dict[ModelName, ModelServer] = Field(default={}, alias="EVOMESH_MODEL_SERVERS")
    started_is_request: bool = Field(default=True, alias="EVOMESH_STARTED_IS_REQUEST")
    lease_seconds: float = Field(default=15, ge=1, le=3600, alias="EVOMESH_LEASE_SECONDS")
    drain_seconds: float = Field(default=8, ge=0, le=86_400, alias="EVOMESH_DRAIN_SECONDS")
    worker_wait: float = Field(default=600, ge=0, le=10**8, alias="EVOMESH_WORKER_WAIT_SECONDS")

    plugins: _Folder | None = Field(default=None, alias="EVOMESH_PLUGINS")
    env_servers: EnvServers = Field(default={}, alias="EVOMESH_ENV_SERVERS")
    env_url: ServerUrl | None = Field(default=None, alias="AGENTGYM_ENV_URL")

    hf_token: SecretStr | None = Field(default=None, alias="HF_TOKEN")
    hf_org: str | None = Field(default=None, pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,95}$", alias="HF_ORG")
    publish_to: Literal["local", "hub"] | None = Field(default=None, alias="EVOMESH_PUBLISH_TO")
    hub_private: bool = Field(default=True, alias="EVOMESH_HUB_PRIVATE")
    publish_attempts: int = Field(default=6, ge=1, le=1000, alias="EVOMESH_PUBLISH_ATTEMPTS")

    supabase_url: _SupabaseUrl | None = Field(default=None, alias="SUPABASE_URL")
    supabase_key: SecretStr | None = Field(
        default=None, alias=_SUPABASE_KEYS[0], validation_alias=AliasChoices(*_SUPABASE_KEYS)
    )

    triggers_enabled: bool = Field(default=True, alias="AGENTGYM_ENABLE")
    trigger_on_plateau: bool = Field(default=True, alias="AGENTGYM_TRIGGER_ON_PLATEAU")
    trigger_on_constellation: bool = Field(default=True, alias="AGENTGYM_TRIGGER_ON_NEW_CONSTELLATION")
    plateau_window: int = Field(default=5, ge=2, le=1000, alias="AGENTGYM_PLATEAU_WINDOW")
    periodic_cycles: int = Field(default=100, ge=0, le=10**6, alias="AGENTGYM_PERIODIC_TRAINING_INTERVAL")
    poll_seconds: float = Field(default=300, ge=0.1, le=86_400, alias="EVOSWARM_POLL_SECONDS")
    sample_limit: int = Field(default=25, ge=1, le=1000, alias="EVOSWARM_SAMPLE_LIMIT")
    namespace: str | None = Field(default=None, alias="EVOSWARM_NAMESPACE")
    target_fitness: float = Field(default=0.95, allow_inf_nan=False, alias="EVOMESH_TARGET_FITNESS")
    cooldown_seconds: float = Field(default=600, ge=0, le=10**8, alias="EVOMESH_COOLDOWN_SECONDS")
    daily_runs: int = Field(default=6, ge=0, alias="EVOMESH_DAILY_RUNS")

    default_algorithm: _Algorithm | None = Field(default=None, alias="AGENTGYM_DEFAULT_ALGORITHM")
    default_horizon: int | None = Field(default=None, ge=1, le=1000, alias="AGENTGYM_DEFAULT_HORIZON")
    default_steps: int | None = Field(default=None, ge=1, le=100_000, alias="AGENTGYM_DEFAULT_EPOCHS")
    default_batch_size: int | None = Field(default=None, ge=1, le=1024, alias="AGENTGYM_DEFAULT_BATCH_SIZE")
    default_learning_rate: float | None = Field(default=None, gt=0, le=1, alias="AGENTGYM_DEFAULT_LR")
    default_kl_coef: float | None = Field(default=None, ge=0, le=100, alias="AGENTGYM_DEFAULT_KL_COEF")
    horizons: _Numbers = Field(default=[5, 10, 15], alias="AGENTGYM_HORIZON_SCHEDULE")
    horizon_thresholds: _Numbers = Field(default=[0, 10, 20], alias="AGENTGYM_HORIZON_EPOCH_THRESHOLDS")
    task_success_weight: _Weight | None = Field(default=None, alias="AGENTGYM_TASK_SUCCESS_WEIGHT")
    retrieval_quality_weight: _Weight | None = Field(default=None, alias="AGENTGYM_RETRIEVAL_QUALITY_WEIGHT")
    cgp_fitness_weight: _Weight | None = Field(default=None, alias="AGENTGYM_CGP_FITNESS_WEIGHT")
    efficiency_weight: _Weight | None = Field(default=None, alias="AGENTGYM_EFFICIENCY_WEIGHT")

    population_size: int = Field(default=8, ge=1, le=128, alias="AGENTGYM_PBT_POPULATION_SIZE")
    interval: int = Field(default=10, ge=1, le=10_000, alias="AGENTGYM_PBT_EVAL_INTERVAL")
    exploit: Literal["truncate", "tournament"] = Field(default="truncate", alias="AGENTGYM_PBT_EXPLOIT_STRATEGY")
    explore: Literal["perturb", "resample"] = Field(default="perturb", alias="AGENTGYM_PBT_EXPLORE_STRATEGY")

    @model_validator(mode="before")
    @classmethod
    def _comments_are_empty(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Compose and some shells pass the line `KEY=  # a hint` on with the hint as its value."""
        return {key: value for key, value in values.items() if not re.match(r"\s*(#\s|#?$)", str(value))}

    @property
    def publishes_to_hub(self) -> bool:
        return self.publish_to == "hub" or (self.publish_to is None and bool(self.hf_token and self.hf_org))

    @property
    def horizon_schedule(self) -> list[list[int]]:
        """A shorter schedule takes the first of the thresholds."""
        stages = [list(stage) for stage in zip(self.horizon_thresholds, self.horizons, strict=False)]
        with suppress(Invalid):
            if len(stages) == len(self.horizons):
                return validate(RunConfig, {"horizon_schedule": stages}).horizon_schedule or []
        raise Invalid(
            "AGENTGYM_HORIZON_SCHEDULE must grow, as 5,10,15 does, and AGENTGYM_HORIZON_EPOCH_THRESHOLDS needs a step "
            "for each of its values, from 0 on, as 0,10,20."
        )

    @property
    def broker_token(self) -> SecretStr | None:
        """The broker that `up` or Compose starts asks for the routes' token."""
        has_other_means = self.nats_user or self.nats_creds or "@" in self.broker_url
        return self.nats_token or (None if has_other_means else self.api_token)

    @property
    def broker_url(self) -> str:
        return self.nats_url or f"nats://127.0.0.1:{NATS_PORT}"


_NAMES = {*(str(field.alias) for field in Settings.model_fields.values()), *_SUPABASE_KEYS}


class _WithDotenv(Settings):
    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], *_: Any, **sources: PydanticBaseSettingsSource
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        saved = EnvSettingsSource(settings_cls)
        saved.env_vars = {name.lower(): value for name, value in read_dotenv(_NAMES).items() if value}
        return sources["env_settings"], saved


def load_settings() -> Settings:
    try:
        settings = _WithDotenv()
    except ValidationError as error:
        places = ((".".join(map(str, problem["loc"])), problem["msg"]) for problem in error.errors())
        problems = "; ".join(f"{place}: {message.removeprefix('Value error, ')}" for place, message in places)
        raise Invalid(f"A setting is wrong. {problems}") from error
    except SettingsError as error:
        name, example = next(pair for field, pair in _JSON_EXAMPLES.items() if f'"{field}"' in str(error))
        raise Invalid(f"{name} must be JSON, such as '{example}'.") from error
    with_pmoves(settings.env_servers, settings.env_url)
    return settings


def all_variables() -> dict[str, str]:
    """Those of `.env` and the environment, whether they are settings of ours or not."""
    saved = read_dotenv(ours=())
    return {name: value for name, value in (saved | dict(os.environ)).items() if value}
