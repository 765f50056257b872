"""Whether a run fits this worker: its device, its environments, its models, its memory and its store."""

import logging
import time
from dataclasses import dataclass
from functools import partial

from evomesh.contracts.workers import STORE_PROBE_KEY, RunProposal, Unfit
from evomesh.core.errors import EvomeshError, NotFound, Unavailable
from evomesh.core.run_config import SELF, RunConfig
from evomesh.core.settings import Settings
from evomesh.envs.catalog import Catalog
from evomesh.infra.storage.artifacts import Artifacts, StoreDown
from evomesh.model import hardware
from evomesh.model.base_models import ModelGated
from evomesh.model.checks import ModelTooLarge
from evomesh.model.loading import load_base
from rl_worker.side_models import side_config, teacher_is_function

log = logging.getLogger(__name__)

_LOCAL_ERRORS = (NotFound, ModelGated, ModelTooLarge, Unavailable)  # another worker may not have these
# How long a model's check is cached: so that a run starts without a request to the Hub, and many runs cost only one.
_FITS_SECONDS = 3600
_UNFIT_SECONDS = 20
_MEMORY_SETTINGS = {"tune", "lora_experts", "load_in_4bit", "merge", "gguf", "memory_budget_gb"}
_OTHER_STORE = "The worker can't see the coordinator's files. Give both the same EVOMESH_HOME or EVOMESH_ARTIFACTS."


@dataclass(frozen=True)
class _ModelCheck:
    expires_at: float
    error: EvomeshError | None


class FitChecker:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._artifacts = Artifacts.of(settings)
        self._cache: dict[object, _ModelCheck] = {}

    def clear_cache(self) -> None:
        self._cache.clear()

    def check(self, run: RunProposal) -> Unfit | None:
        """It blocks. An error that every worker would meet is left for the attempt to report."""
        config = run.config
        unfit = partial(Unfit, run_id=run.run_id)
        try:
            Catalog(self._settings).require(run.environments, run.scorers)
            device = hardware.device().type
            if config.device not in (None, device):
                return unfit(reason=f"It asks for {config.device}, and this worker trains on {device}.")
            if config.sampling_lag and run.base_model not in self._settings.vllm_servers:
                reason = f"sampling_lag needs a vLLM server for {run.base_model}, in the worker's EVOMESH_VLLM_SERVERS."
                return unfit(reason=reason, unknown=True)
            if not self._artifacts.exists(STORE_PROBE_KEY):
                return unfit(reason=_OTHER_STORE, unknown=True)
            self._check_model(run.base_model, run.revision, config)
            self._check_side_models(run)
        except StoreDown as error:
            return unfit(reason=str(error), holds_for=2)
        except _LOCAL_ERRORS as error:
            return unfit(reason=str(error), unknown=isinstance(error, NotFound | ModelGated))
        except Exception as error:  # noqa: BLE001
            log.debug("Run %s could not be checked: %r", run.run_id, error)
        return None

    def _check_side_models(self, run: RunProposal) -> None:
        config = run.config
        names = [config.critic_model, config.judge]
        if run.teacher_run:
            self._check_model(run.teacher_run.base_model, run.teacher_run.revision, run.teacher_run.config)
        elif config.teacher and config.teacher != SELF and not teacher_is_function(config.teacher, self._settings):
            names.append(config.teacher)
        for name in filter(None, names):
            self._check_model(name, None, side_config(config))

    def _check_model(self, name: str, revision: str | None, config: RunConfig) -> None:
        memory_settings = config.model_dump_json(include=_MEMORY_SETTINGS)
        key = (name, revision, memory_settings, config.needs_reference)
        self._cache = {model: check for model, check in self._cache.items() if check.expires_at > time.monotonic()}
        if key not in self._cache:
            try:
                if name not in self._settings.model_servers:
                    load_base(self._settings, name, revision, config, lambda: None, weights=False)
                self._cache[key] = _ModelCheck(time.monotonic() + _FITS_SECONDS, None)
            except _LOCAL_ERRORS as error:
                self._cache[key] = _ModelCheck(time.monotonic() + _UNFIT_SECONDS, error)
        cached_error = self._cache[key].error
        if cached_error:
            raise cached_error.with_traceback(None)
