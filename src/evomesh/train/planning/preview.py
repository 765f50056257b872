"""The plan that a run would get, without starting it."""

from collections.abc import Collection, Mapping
from contextlib import closing

from evomesh.contracts.plan import Plan
from evomesh.core.run_config import RunConfig
from evomesh.data.task_files.task_set import TaskSet
from evomesh.envs.catalog import Catalog
from evomesh.envs.logs import LogsEnvironment
from evomesh.model.profile import ModelProfile
from evomesh.rollout.mixture import EnvironmentMixture
from evomesh.train.planning.planner import make_plan


def preview_plan(
    catalog: Catalog,
    environment: str,
    config: RunConfig,
    given: Collection[str],
    uploaded: Mapping[str, TaskSet],
    model: ModelProfile | None,
    logs: LogsEnvironment | None = None,
) -> Plan:
    sources = catalog.load_all(environment, config, uploaded, logs)
    with closing(EnvironmentMixture(sources, config)) as mixture:
        return make_plan(config, given, mixture, uploaded, model)
