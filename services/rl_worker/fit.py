"""Whether a run fits this worker: its device, its environments, its models, its memory and its store."""

import logging
import time
from functools import partial

from evomesh.contracts.workers import PROBE, RunProposal, Unfit
from evomesh.core.errors import EvomeshError, NotFound, Unavailable
from evomesh.core.run_config import RunConfig
from evomesh.core.settings import Settings
from evomesh.envs.catalog import Catalog
from evomesh.infra.storage.artifacts import Artifacts, StoreDown
from evomesh.model import hardware
from evomesh.model.base_models import Gated, TooBig
from evomesh.model.loading import load_base

log = logging.getLogger(__name__)

_OWN_TROUBLES = NotFound, Gated, TooBig, Unavailable
_FITS_SECONDS, _UNFIT_SECONDS = 3600, 20  # so that a run starts without a request to the Hub, and many cost only one
_ELSEWHERE = "The worker can't see the coordinator's files. Give both the same EVOMESH_HOME or EVOMESH_ARTIFACTS."


class Fit:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._artifacts = settings, Artifacts.of(settings)
        self.known: dict[object, tuple[float, EvomeshError | None]] = {}  # of models: until when, and what is wrong

    def obstacle(self, run: RunProposal) -> Unfit | None:
        """It blocks. Any trouble that every worker would meet is left for the attempt to report."""
        unfit = partial(Unfit, run_id=run.run_id)
        try:
            Catalog(self._settings).require(run.environments, run.scorers)
            if run.recipe.device not in (None, here := hardware.device().type):
                return unfit(reason=f"It asks for {run.recipe.device}, and this worker trains on {here}.")
            if not self._artifacts.exists(PROBE):
                return unfit(reason=_ELSEWHERE, unknown=True)
            self._check_model(run.base_model, run.revision, run.recipe)
            if run.recipe.critic_model:
                self._check_model(run.recipe.critic_model, None, run.recipe)
        except StoreDown as error:
            return unfit(reason=str(error), holds_for=2)
        except _OWN_TROUBLES as error:
            return unfit(reason=str(error), unknown=isinstance(error, NotFound | Gated))
        except Exception as error:  # noqa: BLE001
            log.debug("Run %s could not be checked: %r", run.run_id, error)
        return None

    def _check_model(self, name: str, revision: str | None, recipe: RunConfig) -> None:
        key = (
            name,
            revision,
            recipe.model_dump_json(include={"tune", "merge", "memory_budget_gb"}),
            bool(recipe.kl_coef),
        )
        self.known = {model: found for model, found in self.known.items() if found[0] > time.monotonic()}
        if key not in self.known:
            try:
                if name not in self._settings.model_servers:
                    load_base(self._settings, name, revision, recipe, lambda: None, weights=False)
                self.known[key] = time.monotonic() + _FITS_SECONDS, None
            except _OWN_TROUBLES as error:
                self.known[key] = time.monotonic() + _UNFIT_SECONDS, error
        if trouble := self.known[key][1]:
            raise trouble.with_traceback(None)
