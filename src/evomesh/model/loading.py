"""From a model's name to its files and its profile, under the operator's settings."""

from collections.abc import Callable

from evomesh.core.errors import Invalid
from evomesh.core.run_config import RunConfig
from evomesh.core.settings import Settings
from evomesh.model import hardware
from evomesh.model.base_models import BaseModelFiles, fetch_base_model
from evomesh.model.profile import ModelProfile
from evomesh.model.profiling import profile_model


def describe_model(
    settings: Settings,
    name: str,
    revision: str | None,
    config: RunConfig,
    check_cancelled: Callable[[], None] = lambda: None,
) -> ModelProfile | None:
    """For the planner. Nothing is known of a model on an outside server."""
    if name in settings.model_servers:
        return None
    files = load_base(settings, name, revision, config, check_cancelled, weights=False)
    return profile_model(files, thinking=config.thinking)


def load_base(
    settings: Settings,
    name: str,
    revision: str | None,
    config: RunConfig,
    check_cancelled: Callable[[], None],
    *,
    weights: bool = True,
) -> BaseModelFiles:
    if name in settings.model_servers:
        raise Invalid(
            f"{name} is on an outside server, so it can't be trained or served here. It can play, with baseline or "
            "apo, and judge, teach or criticise."
        )
    hardware.set_precision(settings.precision)  # it decides whether the model fits
    token = settings.hf_token.get_secret_value() if settings.hf_token else None
    return fetch_base_model(name, revision, config, settings.model_aliases, token, check_cancelled, weights=weights)
