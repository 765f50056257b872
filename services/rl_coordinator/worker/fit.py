"""Whether a run fits this worker: its device, its environments, its model and its memory."""

import logging
import time

from evomesh.environments.catalog import Catalog
from evomesh.errors import NotFound
from evomesh.settings import Settings
from evomesh.training import hardware
from evomesh.training.base_models import TooBig
from rl_coordinator.protocol import Proposal, Unfit
from rl_coordinator.worker.models import load_base

log = logging.getLogger(__name__)

_TRUSTED_SECONDS = 3600  # so that a run starts without a request to the Hub


class Fit:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.fitted: dict[object, float] = {}

    def obstacle(self, run: Proposal) -> Unfit | None:
        """It blocks. Any trouble that another worker would meet too is left for the attempt to report."""
        try:
            Catalog(self._settings).require(run.environments, run.scorers)
            if run.recipe.device not in (None, here := hardware.device().type):
                return Unfit(
                    run_id=run.run_id, reason=f"It asks for {run.recipe.device}, and this worker trains on {here}."
                )
            self._check_model(run)
        except (NotFound, TooBig) as error:
            return Unfit(run_id=run.run_id, reason=str(error), unknown=isinstance(error, NotFound))
        except Exception as error:  # noqa: BLE001
            log.debug("Run %s could not be checked: %r", run.run_id, error)
        return None

    def _check_model(self, run: Proposal) -> None:
        key = (
            run.base_model,
            run.revision,
            run.recipe.model_dump_json(include={"tune", "kl_coef", "merge", "memory_budget_gb"}),
        )
        self.fitted = {known: until for known, until in self.fitted.items() if until > time.monotonic()}
        if key not in self.fitted and run.base_model not in self._settings.model_servers:
            load_base(self._settings, run.base_model, run.revision, run.recipe, lambda: None, weights=False)
            self.fitted[key] = time.monotonic() + _TRUSTED_SECONDS
