"""The models beside a run's own: its critic, its judge and its teacher. Each is outside, or loaded here."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext

from evomesh.chat.openai_client import OpenAIClient
from evomesh.contracts.workers import TeacherRun
from evomesh.core.errors import Invalid, NotFound
from evomesh.core.run_config import SELF, RunConfig
from evomesh.core.settings import Settings
from evomesh.envs.catalog import Catalog
from evomesh.infra.storage.artifacts import Artifacts
from evomesh.model.loading import load_base
from evomesh.model.policy import Policy
from evomesh.rollout.collector import Model
from evomesh.rollout.event_loop import EventLoopThread
from evomesh.rollout.judge.judge import JudgeModel
from evomesh.rollout.judge.models import local_judge, outside_judge
from evomesh.train.teacher import TeacherModel, as_script


def side_config(config: RunConfig) -> RunConfig:
    """What a side model is loaded with."""
    return RunConfig(memory_budget_gb=config.memory_budget_gb)


def teacher_is_function(name: str, settings: Settings) -> bool:
    """Or else a model. A name without an organisation is never looked up on the Hub, since it is likelier a typo."""
    is_function = Catalog(settings).has_teacher(name)
    is_model = "/" in name or name in settings.model_servers or name in settings.model_aliases
    if is_function and is_model:
        raise Invalid(f"Two teachers are named {name!r} (plug-in and model). Rename one.")
    if not (is_function or is_model):
        raise NotFound(
            f"There is no teacher named {name!r}. Name a completed run, a model such as org/model, one in "
            "EVOMESH_MODEL_SERVERS or EVOMESH_MODEL_ALIASES, or a file in EVOMESH_PLUGINS that defines `teach`."
        )
    return is_function


class SideModels:
    def __init__(
        self,
        settings: Settings,
        config: RunConfig,
        loop: EventLoopThread,
        cleanup: ExitStack,
        check_cancelled: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._config = side_config(config)
        self._loop = loop
        self._cleanup = cleanup
        self._check_cancelled = check_cancelled

    def connect(self, name: str) -> OpenAIClient | None:
        """A client for the model, if it is on an outside server."""
        if name not in self._settings.model_servers:
            return None
        server = OpenAIClient(name, self._settings.model_servers[name])
        self._cleanup.callback(self._disconnect, server)
        return server

    def model(self, name: str) -> Model:
        server = self.connect(name)
        if server:
            return server
        base = load_base(self._settings, name, None, self._config, self._check_cancelled)
        return Policy(base, self._config, trains=False)

    def judge(self, name: str) -> JudgeModel:
        server = self.connect(name)
        if server:
            return outside_judge(server, self._settings.model_servers[name].concurrency, self._check_cancelled)
        return local_judge(self._settings, name, self._config, self._check_cancelled)

    def teacher(self, name: str, run: TeacherRun | None) -> TeacherModel:
        if run:
            return TeacherModel(self.connect(run.base_model) or self._trained_model(run), run.config.system_prompt)
        if name == SELF:
            return TeacherModel(None)
        if teacher_is_function(name, self._settings):
            return TeacherModel(as_script(Catalog(self._settings).teacher(name)))
        return TeacherModel(self.model(name))

    def _trained_model(self, run: TeacherRun) -> Policy:
        base = load_base(self._settings, run.base_model, run.revision, run.config, self._check_cancelled)
        with Artifacts.of(self._settings).reading(run.checkpoint) if run.checkpoint else nullcontext() as checkpoint:
            return Policy(base, run.config, checkpoint, trains=False)

    def _disconnect(self, server: OpenAIClient) -> None:
        if not self._loop.stuck:
            self._loop.run(server.close())
