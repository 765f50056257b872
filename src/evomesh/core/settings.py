"""The operator's settings, which come from environment variables and `.env`. Each is declared once, here.

`docs/generate.py` writes `env.example` and the manual's reference tables from these declarations. Each class below is
one section there, and its docstring is the section's title.
"""

import os
import re
import shlex
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    SecretStr,
    ValidationError,
    model_validator,
)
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
from evomesh.core.model_servers import ModelServer, VllmServer
from evomesh.core.names import ModelName
from evomesh.core.run_config import RL, RunConfig
from evomesh.core.validation import validate

Role = Literal["inference", "controller", "coordinator", "publisher", "worker"]
PORTS: dict[Role, int] = {"inference": 8112, "controller": 8113, "coordinator": 8114, "publisher": 8115, "worker": 8116}
NATS_PORT = 4222
TrackerName = Literal["mlflow", "wandb", "tensorboard"]

_SUPABASE_KEYS = ("SUPABASE_SERVICE_ROLE_KEY", "SUPABASE_SERVICE_KEY", "SUPABASE_KEY")
_JSON_EXAMPLES = {
    "model_aliases": '{"mine": "/models/mine"}',
    "model_servers": '{"teacher": {"url": "http://127.0.0.1:8000/v1"}}',
    "vllm_servers": '{"Qwen/Qwen3-8B": {"url": "http://127.0.0.1:8000/v1", "folder": "/adapters"}}',
    "env_servers": '{"textcraft": "http://127.0.0.1:36001"}',
}
_BROKER_URL = re.compile(
    r"""
    (\w+://)?          # scheme
    ([^/?#]*@)?        # credentials
    (\[.*\]|[^:/@]+)   # host
    (:\d+)?            # port
    (/[^@]*)?          # path
    """,
    re.VERBOSE,
)


def expand(path: Path) -> Path:
    """The absolute path, with `~` replaced."""
    if "\0" in str(path):
        raise ValueError("a path can't hold a NUL")
    try:
        return path.expanduser().absolute()
    except RuntimeError as error:
        raise ValueError(f"there is no home folder for {path.parts[0]}") from error


def command_name() -> str:
    """What the user typed to start evomesh, for hints in messages. `./run` passes its own name."""
    return shlex.quote(os.environ.get("_EVOMESH_COMMAND") or "evomesh")


def _check_broker_urls(urls: str) -> str:
    """A URL with such a password could not connect, and the error would show a part of the password."""
    has_credentials = "@" in urls
    if has_credentials and not all(_BROKER_URL.fullmatch(url.strip()) for url in urls.split(",")):
        raise ValueError("a password or token with one of / , ? # must go into NATS_PASSWORD or NATS_TOKEN")
    return urls


def _check_bucket_url(url: str) -> str:
    url = url.strip()
    if not re.fullmatch(r"s3://[\w.-]+(/\S*)?", url, re.ASCII):
        raise ValueError("must be like s3://bucket/prefix. Unset it for a folder under EVOMESH_HOME")
    return url


def _check_supabase_url(url: str) -> str:
    url = url.strip()
    if not re.match(r"https?://[^/\s]", url):
        raise ValueError("must start with https:// or http://")
    return url.rstrip("/").removesuffix("/rest/v1")  # Supabase's client appends that path itself


def _check_webhook_url(secret: SecretStr) -> SecretStr:
    url = secret.get_secret_value().strip()
    if not re.fullmatch(r"https?://[^/\s]\S*", url):
        raise ValueError("must start with https:// or http://")
    return SecretStr(url)


def _check_token(secret: SecretStr) -> SecretStr:
    """The token has to fit into an HTTP header."""
    token = secret.get_secret_value().strip()
    if not re.fullmatch(r"[!-~]+", token):
        raise ValueError("must be ASCII without spaces")
    return SecretStr(token)


def _normalize_log_level(level: str) -> str:
    """Other programs read this variable too, and have other names for the levels."""
    level = level.upper()
    return {"WARN": "WARNING", "TRACE": "DEBUG", "FATAL": "CRITICAL"}.get(level, level)


def _split_words(value: object) -> object:
    return re.findall(r"[^\s,\[\]\"']+", value) if isinstance(value, str) else value


def _split_numbers(value: object) -> object:
    return value.strip("[] ").split(",") if isinstance(value, str) else value


def _is_blank_or_comment(value: object) -> bool:
    return bool(re.match(r"\s*(#\s|#?$)", str(value)))


_BrokerUrls = Annotated[str, AfterValidator(_check_broker_urls)]
_BucketUrl = Annotated[str, AfterValidator(_check_bucket_url)]
_SupabaseUrl = Annotated[str, AfterValidator(_check_supabase_url)]
_WebhookUrl = Annotated[SecretStr, AfterValidator(_check_webhook_url)]
_Token = Annotated[SecretStr, AfterValidator(_check_token)]
_Path = Annotated[Path, AfterValidator(expand)]
_Words = Annotated[list[str], NoDecode, BeforeValidator(_split_words)]
_TrackerNames = Annotated[list[TrackerName], NoDecode, BeforeValidator(_split_words)]
_Numbers = Annotated[list[int], NoDecode, BeforeValidator(_split_numbers)]
_Weight = Annotated[float, Field(ge=-1e6, le=1e6)]
_LogLevel = Annotated[Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"], BeforeValidator(_normalize_log_level)]
if TYPE_CHECKING:  # a type checker can't read a Literal that is built from a table
    _RlAlgorithm = str
else:
    _RlAlgorithm = Annotated[Literal[*RL], BeforeValidator(str.lower)]


class _Broker(BaseModel):
    """The broker"""

    nats_url: _BrokerUrls | None = Field(
        default=None,
        alias="NATS_URL",
        description="The address of the NATS broker, which needs JetStream. Separate several addresses with commas. "
        "If not set, `evomesh up` starts its own broker, and other commands use nats://127.0.0.1:4222.",
    )
    nats_token: SecretStr | None = Field(
        default=None,
        alias="NATS_TOKEN",
        description="The token for a broker that requires one. It may also be part of `NATS_URL`.",
    )
    nats_user: str | None = Field(
        default=None,
        alias="NATS_USER",
        description="The user name for a broker that requires one. It may also be part of `NATS_URL`.",
    )
    nats_password: SecretStr | None = Field(
        default=None,
        alias="NATS_PASSWORD",
        description="The password of `NATS_USER`. It may also be part of `NATS_URL`.",
    )
    nats_creds: _Path | None = Field(
        default=None, alias="NATS_CREDS", description="The path of a `.creds` file, which holds a JWT and its seed."
    )
    nats_ca: _Path | None = Field(
        default=None,
        alias="NATS_CA",
        description="For TLS, the PEM file of the authority that signed the broker's certificate.",
    )
    nats_cert: _Path | None = Field(
        default=None, alias="NATS_CERT", description="For TLS, the PEM file of the client certificate."
    )
    nats_key: _Path | None = Field(
        default=None, alias="NATS_KEY", description="For TLS, the PEM file of the client certificate's key."
    )
    replicas: int | None = Field(
        default=None,
        ge=1,
        le=5,
        alias="EVOMESH_REPLICAS",
        description="The number of replicas of each stream. If not set, 3 on a cluster and otherwise 1.",
    )


class _Addresses(BaseModel):
    """Addresses and access"""

    url: str = Field(
        default=f"http://127.0.0.1:{PORTS['coordinator']}",
        alias="EVOMESH_URL",
        description="The coordinator's URL, for `evomesh train` and the other client commands.",
    )
    host: str = Field(
        default="127.0.0.1", alias="EVOMESH_HOST", description="The address on which `evomesh serve` listens."
    )
    port: int | None = Field(
        default=None,
        ge=1,
        le=65535,
        alias="EVOMESH_PORT",
        description="The port on which `evomesh serve` listens. If not set, 8112 to 8116, depending on the role.",
    )
    api_token: _Token | None = Field(
        default=None,
        alias="EVOMESH_API_TOKEN",
        description="If set, the HTTP routes require this bearer token, and the commands send it.",
    )
    private_network: bool = Field(
        default=False, alias="EVOMESH_PRIVATE_NETWORK", description="Allow listening beyond loopback without a token."
    )
    allowed_hosts: _Words = Field(
        default=[],
        alias="EVOMESH_ALLOWED_HOSTS",
        description="More host names under which browsers and clients reach the mesh, separated by commas. `*` is a "
        "wildcard.",
    )
    allowed_models: _Words = Field(
        default=[],
        alias="EVOMESH_ALLOWED_MODELS",
        description="The only models that a request may name, such as `Qwen/*,mine`. If not set, any model is allowed.",
    )
    max_queue: int = Field(
        default=20_000, ge=1, le=10**9, alias="EVOMESH_MAX_QUEUE", description="The maximum number of pending runs."
    )
    max_import_gb: float = Field(
        default=10,
        gt=0,
        le=10**6,
        alias="EVOMESH_MAX_IMPORT_GB",
        description="The maximum size in GB of a trajectory file to import, compressed or not.",
    )


class _Storage(BaseModel):
    """Storage"""

    home: _Path = Field(
        default=Path(".evomesh"),
        alias="EVOMESH_HOME",
        description="The state folder, which holds databases, checkpoints, trajectories and publications.",
    )
    database_url: SecretStr | None = Field(
        default=None,
        alias="DATABASE_URL",
        description="Use PostgreSQL in place of the SQLite files: `postgresql://user:password@host:5432/name`.",
    )
    database_schema: str | None = Field(
        default=None,
        pattern=r"^[a-z_][a-z0-9_]{0,62}$",
        alias="EVOMESH_DATABASE_SCHEMA",
        description="The PostgreSQL schema for evomesh's tables, which is created if it is missing. If not set, the "
        "database's default schema.",
    )
    database_is_shared: bool = Field(
        default=False,
        alias="EVOMESH_DATABASE_SHARED",
        description="Allow a first start in a database that holds another program's tables.",
    )
    artifacts_url: _BucketUrl | None = Field(
        default=None,
        alias="EVOMESH_ARTIFACTS",
        description="Use S3 in place of the folder of checkpoints and trajectories: `s3://bucket/prefix`.",
    )
    s3_endpoint: ServerUrl | None = Field(
        default=None, alias="AWS_ENDPOINT_URL", description="The URL of an S3 server other than AWS's."
    )
    s3_region: str | None = Field(
        default=None, pattern=r"^[A-Za-z0-9-]+$", alias="AWS_REGION", description="The S3 region."
    )
    s3_key_id: str | None = Field(
        default=None,
        alias="AWS_ACCESS_KEY_ID",
        description="The S3 access key's id. AWS's other ways to sign in work too.",
    )
    s3_secret: SecretStr | None = Field(
        default=None, alias="AWS_SECRET_ACCESS_KEY", description="The S3 access key's secret."
    )
    s3_session_token: SecretStr | None = Field(
        default=None, alias="AWS_SESSION_TOKEN", description="The session token of temporary S3 credentials."
    )
    disk_budget_gb: float | None = Field(
        default=None,
        gt=0,
        le=10**9,
        alias="EVOMESH_DISK_BUDGET_GB",
        description="When the artifact store grows beyond this many GB, the files of the oldest runs are deleted. If "
        "not set, only `evomesh gc` deletes them.",
    )


class _Reporting(BaseModel):
    """Logs, the webhook and events"""

    log_level: _LogLevel = Field(
        default="INFO",
        alias="LOG_LEVEL",
        description="The log level: `DEBUG`, `INFO`, `WARNING`, `ERROR` or `CRITICAL`.",
    )
    log_format: Format | None = Field(
        default=None,
        alias="EVOMESH_LOG_FORMAT",
        description="The log format: `json` or `text`. If not set, a terminal gets text, and anything else gets JSON.",
    )
    webhook_url: _WebhookUrl | None = Field(
        default=None,
        alias="EVOMESH_WEBHOOK_URL",
        description="The URL to which the coordinator posts failures, publications and new champions.",
    )
    wire: Literal["envelope", "bare"] = Field(
        default="envelope",
        alias="EVOMESH_WIRE",
        description="How events are sent: in an `envelope`, or `bare` for consumers that read only the payload. Both "
        "forms are always accepted.",
    )
    started_is_request: bool = Field(
        default=True,
        alias="EVOMESH_STARTED_IS_REQUEST",
        description="Treat another system's `train.started` event, for a run that is not known here, as a request for "
        "that run.",
    )


class _Trackers(BaseModel):
    """Experiment trackers"""

    trackers: _TrackerNames = Field(
        default=[],
        alias="EVOMESH_TRACKERS",
        description="Where the coordinator copies each new run: any of `mlflow`, `wandb` and `tensorboard`, separated "
        "by commas. Each needs the extra of its name.",
    )
    tracker_project: str = Field(
        default="evomesh",
        alias="EVOMESH_TRACKER_PROJECT",
        description="The experiment in MLflow, and the project in Weights & Biases.",
    )
    mlflow_url: SecretStr | None = Field(
        default=None, alias="MLFLOW_TRACKING_URI", description="The URL of the MLflow server."
    )
    tensorboard_folder: _Path | None = Field(
        default=None,
        alias="EVOMESH_TENSORBOARD_DIR",
        description="The folder for TensorBoard. If not set, `trackers/tensorboard` in the state folder.",
    )
    dashboard_url: ServerUrl | None = Field(
        default=None,
        alias="EVOMESH_DASHBOARD_URL",
        description="The dashboard as your team reaches it, for the links in trackers. If not set, `EVOMESH_URL`.",
    )


class _Training(BaseModel):
    """Models and workers"""

    base_model: ModelName | None = Field(
        default=None,
        alias="AGENTGYM_BASE_MODEL",
        description="The model for requests that name none. If not set, a worker takes the default that suits its "
        "hardware.",
    )
    model_aliases: dict[ModelName, _Path] = Field(
        default={},
        alias="EVOMESH_MODEL_ALIASES",
        description='Names for models in folders on the workers, as JSON: `{"mine": "/models/mine"}`.',
    )
    model_servers: dict[ModelName, ModelServer] = Field(
        default={},
        alias="EVOMESH_MODEL_SERVERS",
        description='Names for models on OpenAI-compatible servers, as JSON: `{"teacher": {"url": '
        '"http://127.0.0.1:8000/v1", "model": "its-name", "api_key": "…"}}`. These models can be '
        "evaluated, and can judge, teach and critique prompts, but are not trained.",
    )
    vllm_servers: dict[ModelName, VllmServer] = Field(
        default={},
        alias="EVOMESH_VLLM_SERVERS",
        description='For a base model, the vLLM server on which its runs sample, as JSON: `{"Qwen/Qwen3-8B": {"url": '
        '"http://127.0.0.1:8000/v1", "folder": "/adapters"}}`.',
    )
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        default="auto",
        alias="EVOMESH_PRECISION",
        description="The type in which models compute. `auto` is `bfloat16` where the GPU or CPU has hardware for "
        "it, and otherwise `float32`. Trained weights are always in `float32`.",
    )
    lease_seconds: float = Field(
        default=15,
        ge=1,
        le=3600,
        alias="EVOMESH_LEASE_SECONDS",
        description="How long a worker or a runner may be silent before its lease expires and its work goes to "
        "another.",
    )
    drain_seconds: float = Field(
        default=8,
        ge=0,
        le=86_400,
        alias="EVOMESH_DRAIN_SECONDS",
        description="How long a worker may take to finish its step after SIGTERM, and an inference server its replies.",
    )
    serving_queue: int = Field(
        default=256,
        ge=1,
        le=100_000,
        alias="EVOMESH_SERVING_QUEUE",
        description="How many requests an inference server holds, waiting or being sampled. More get HTTP 429.",
    )
    worker_wait: float = Field(
        default=600,
        ge=0,
        le=10**8,
        alias="EVOMESH_WORKER_WAIT_SECONDS",
        description="How long a run waits before it fails, when it fits none of the connected workers.",
    )


class _Environments(BaseModel):
    """Environments"""

    plugins: _Path | None = Field(
        default=None,
        alias="EVOMESH_PLUGINS",
        description="A folder of environments, scorers and teachers in Python, one in each file. Compose mounts this "
        "folder, or `./plugins` if it is not set.",
    )
    env_servers: EnvServers = Field(
        default={},
        alias="EVOMESH_ENV_SERVERS",
        description='Names for AgentGym and OpenEnv servers, as JSON: `{"textcraft": "http://127.0.0.1:36001"}`.',
    )
    env_url: ServerUrl | None = Field(
        default=None, alias="AGENTGYM_ENV_URL", description="The URL of the server for the environment `pmoves-hirag`."
    )


class _Publishing(BaseModel):
    """Publishing"""

    hf_token: SecretStr | None = Field(
        default=None,
        alias="HF_TOKEN",
        description="The Hugging Face token. By itself it only downloads private and gated models, and uploads "
        "nothing.",
    )
    hf_org: str | None = Field(
        default=None,
        pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,95}$",
        alias="HF_ORG",
        description="The Hugging Face organisation or user. With both this and `HF_TOKEN`, publications go to the Hub.",
    )
    publish_to: Literal["local", "hub"] | None = Field(
        default=None,
        alias="EVOMESH_PUBLISH_TO",
        description="Publish to a `local` folder or to the `hub`, whatever `HF_TOKEN` and `HF_ORG` say.",
    )
    hub_private: bool = Field(
        default=True, alias="EVOMESH_HUB_PRIVATE", description="Make new repositories on the Hub private."
    )
    publish_attempts: int = Field(
        default=6,
        ge=1,
        le=1000,
        alias="EVOMESH_PUBLISH_ATTEMPTS",
        description="The number of tries before a publication fails. The pause between tries doubles from 1 second up "
        "to 10 minutes.",
    )


class _Supabase(BaseModel):
    """Supabase"""

    supabase_url: _SupabaseUrl | None = Field(
        default=None,
        alias="SUPABASE_URL",
        description="The Supabase project's URL. With this and the key, the coordinator keeps a copy of its records "
        "there, and the controller reads geometry packets from there.",
    )
    supabase_key: SecretStr | None = Field(
        default=None,
        alias=_SUPABASE_KEYS[0],
        validation_alias=AliasChoices(*_SUPABASE_KEYS),
        description="The project's service role key. `SUPABASE_SERVICE_KEY` and `SUPABASE_KEY` are read too.",
    )


class _Retraining(BaseModel):
    """When the controller retrains"""

    triggers_enabled: bool = Field(
        default=True, alias="AGENTGYM_ENABLE", description="Let the controller retrain agents by itself."
    )
    trigger_on_plateau: bool = Field(
        default=True,
        alias="AGENTGYM_TRIGGER_ON_PLATEAU",
        description="Retrain an agent whose fitness has reached a plateau.",
    )
    trigger_on_constellation: bool = Field(
        default=True,
        alias="AGENTGYM_TRIGGER_ON_NEW_CONSTELLATION",
        description="Retrain an agent that reports a new constellation.",
    )
    plateau_window: int = Field(
        default=5,
        ge=2,
        le=1000,
        alias="AGENTGYM_PLATEAU_WINDOW",
        description="The number of flat fitness reports that make a plateau.",
    )
    target_fitness: float = Field(
        default=0.95,
        allow_inf_nan=False,
        alias="EVOMESH_TARGET_FITNESS",
        description="An agent whose fitness is flat at this value or above is not retrained.",
    )
    poll_seconds: float = Field(
        default=300,
        ge=0.1,
        le=86_400,
        alias="EVOSWARM_POLL_SECONDS",
        description="The length of the controller's cycle, in seconds.",
    )
    periodic_cycles: int = Field(
        default=100,
        ge=0,
        le=10**6,
        alias="AGENTGYM_PERIODIC_TRAINING_INTERVAL",
        description="The number of cycles after which an agent is retrained on schedule. 0 turns this off.",
    )
    sample_limit: int = Field(
        default=25,
        ge=1,
        le=1000,
        alias="EVOSWARM_SAMPLE_LIMIT",
        description="The number of geometry packets that are read from Supabase in each cycle.",
    )
    namespace: str | None = Field(
        default=None, alias="EVOSWARM_NAMESPACE", description="Read only the geometry packets of this namespace."
    )
    cooldown_seconds: float = Field(
        default=600,
        ge=0,
        le=10**8,
        alias="EVOMESH_COOLDOWN_SECONDS",
        description="How long the controller waits after an agent's run before it retrains that agent.",
    )
    daily_runs: int = Field(
        default=6,
        ge=0,
        alias="EVOMESH_DAILY_RUNS",
        description="The maximum number of times that an agent is retrained in 24 hours.",
    )


class _ControllerRuns(BaseModel):
    """The config of the controller's runs"""

    default_algorithm: _RlAlgorithm | None = Field(
        default=None,
        alias="AGENTGYM_DEFAULT_ALGORITHM",
        description="The RL `algorithm` of the controller's runs. If not set, the run's own default applies, as for "
        "the settings below.",
    )
    default_horizon: int | None = Field(
        default=None,
        ge=1,
        le=1000,
        alias="AGENTGYM_DEFAULT_HORIZON",
        description="The `horizon` of the controller's runs.",
    )
    default_steps: int | None = Field(
        default=None,
        ge=1,
        le=100_000,
        alias="AGENTGYM_DEFAULT_EPOCHS",
        description="The `steps` of the controller's runs. An epoch means a step here.",
    )
    default_batch_size: int | None = Field(
        default=None,
        ge=1,
        le=1024,
        alias="AGENTGYM_DEFAULT_BATCH_SIZE",
        description="The `batch_size` of the controller's runs.",
    )
    default_learning_rate: float | None = Field(
        default=None,
        gt=0,
        le=1,
        alias="AGENTGYM_DEFAULT_LR",
        description="The `learning_rate` of the controller's runs.",
    )
    default_kl_coef: float | None = Field(
        default=None,
        ge=0,
        le=100,
        alias="AGENTGYM_DEFAULT_KL_COEF",
        description="The `kl_coef` of the controller's runs.",
    )
    horizons: _Numbers = Field(
        default=[5, 10, 15],
        alias="AGENTGYM_HORIZON_SCHEDULE",
        description="The turn limits that the controller's runs go through.",
    )
    horizon_thresholds: _Numbers = Field(
        default=[0, 10, 20],
        alias="AGENTGYM_HORIZON_EPOCH_THRESHOLDS",
        description="The steps from which each of those turn limits applies.",
    )
    task_success_weight: _Weight | None = Field(
        default=None,
        alias="AGENTGYM_TASK_SUCCESS_WEIGHT",
        description="The weight of the reward part `task_success`. If not set, the environment's own weight applies, "
        "as for the parts below.",
    )
    retrieval_quality_weight: _Weight | None = Field(
        default=None,
        alias="AGENTGYM_RETRIEVAL_QUALITY_WEIGHT",
        description="The weight of the reward part `retrieval_quality`.",
    )
    cgp_fitness_weight: _Weight | None = Field(
        default=None, alias="AGENTGYM_CGP_FITNESS_WEIGHT", description="The weight of the reward part `cgp_fitness`."
    )
    efficiency_weight: _Weight | None = Field(
        default=None, alias="AGENTGYM_EFFICIENCY_WEIGHT", description="The weight of the reward part `efficiency`."
    )


class _Populations(BaseModel):
    """Defaults for populations"""

    population_size: int = Field(
        default=8,
        ge=1,
        le=128,
        alias="AGENTGYM_PBT_POPULATION_SIZE",
        description="The number of members in a population. If it is not set, methods other than `pbt` take fewer.",
    )
    interval: int = Field(
        default=10,
        ge=1,
        le=10_000,
        alias="AGENTGYM_PBT_EVAL_INTERVAL",
        description="The number of steps in a generation.",
    )
    exploit: Literal["truncate", "tournament"] = Field(
        default="truncate",
        alias="AGENTGYM_PBT_EXPLOIT_STRATEGY",
        description="How weak members are replaced: `truncate` or `tournament`.",
    )
    explore: Literal["perturb", "resample"] = Field(
        default="perturb",
        alias="AGENTGYM_PBT_EXPLORE_STRATEGY",
        description="How genes are mutated: `perturb` or `resample`.",
    )


class Settings(
    _Broker,
    _Addresses,
    _Storage,
    _Reporting,
    _Trackers,
    _Training,
    _Environments,
    _Publishing,
    _Supabase,
    _Retraining,
    _ControllerRuns,
    _Populations,
    BaseSettings,
):
    model_config = SettingsConfigDict(extra="ignore", env_ignore_empty=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_comments(cls, values: dict[str, object]) -> dict[str, object]:
        """Compose and some shells pass the line `KEY=  # a hint` on with the hint as its value."""
        return {key: value for key, value in values.items() if not _is_blank_or_comment(value)}

    def require_allowed_model(self, field: str, model: str | None) -> None:
        patterns = self.allowed_models
        if not patterns or model is None or model == self.base_model:
            return
        if not any(fnmatchcase(model.lower(), pattern.lower()) for pattern in patterns):
            listed = ", ".join(patterns)
            raise Invalid(f"{field}: {model} is not among the operator's EVOMESH_ALLOWED_MODELS ({listed})")

    @property
    def publishes_to_hub(self) -> bool:
        if self.publish_to is None:
            return bool(self.hf_token and self.hf_org)
        return self.publish_to == "hub"

    @property
    def horizon_schedule(self) -> list[list[int]]:
        """The `horizon_schedule` of the controller's runs. Thresholds beyond the last turn limit are ignored."""
        schedule = [[start, limit] for start, limit in zip(self.horizon_thresholds, self.horizons, strict=False)]
        if len(schedule) == len(self.horizons):
            with suppress(Invalid):
                validate(RunConfig, {"horizon_schedule": schedule})
                return schedule
        raise Invalid(
            "AGENTGYM_HORIZON_SCHEDULE must grow, as 5,10,15 does, and AGENTGYM_HORIZON_EPOCH_THRESHOLDS needs a step "
            "for each of its values, from 0 on, as 0,10,20."
        )

    @property
    def broker_token(self) -> SecretStr | None:
        """The API token serves as the default, because the broker that `up` or Compose starts requires it."""
        if self.nats_token:
            return self.nats_token
        has_other_credentials = self.nats_user or self.nats_creds or "@" in self.broker_url
        return None if has_other_credentials else self.api_token

    @property
    def broker_url(self) -> str:
        return self.nats_url or f"nats://127.0.0.1:{NATS_PORT}"


_VARIABLES = {str(field.alias) for field in Settings.model_fields.values()} | set(_SUPABASE_KEYS)


class _SettingsWithDotenv(Settings):
    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], *_: object, **sources: PydanticBaseSettingsSource
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        dotenv = EnvSettingsSource(settings_cls)
        dotenv.env_vars = {name.lower(): value for name, value in read_dotenv(_VARIABLES).items() if value}
        return sources["env_settings"], dotenv  # the first source wins


def load_settings() -> Settings:
    """Reads the environment and `.env`. A wrong value raises `Invalid`, which names the variable."""
    try:
        settings = _SettingsWithDotenv()
    except ValidationError as error:
        raise Invalid(f"A setting is wrong. {_describe_problems(error)}") from error
    except SettingsError as error:
        field = next(field for field in _JSON_EXAMPLES if f'"{field}"' in str(error))
        variable = Settings.model_fields[field].alias
        raise Invalid(f"{variable} must be JSON, such as '{_JSON_EXAMPLES[field]}'.") from error
    with_pmoves(settings.env_servers, settings.env_url)  # raises if the two settings don't go together
    return settings


def _describe_problems(error: ValidationError) -> str:
    problems = []
    for problem in error.errors():
        variable = ".".join(str(part) for part in problem["loc"])
        message = problem["msg"].removeprefix("Value error, ")
        problems.append(f"{variable}: {message}")
    return "; ".join(problems)


def all_variables() -> dict[str, str]:
    """Every variable of `.env` and the environment that has a value, whether it is a setting of evomesh or not."""
    variables = read_dotenv(ours=()) | dict(os.environ)
    return {name: value for name, value in variables.items() if value}
