"""The plan that a run would get, without starting it."""

from collections.abc import Collection, Mapping
from contextlib import closing

from evomesh.environments.catalog import Catalog
from evomesh.environments.course import Course
from evomesh.environments.task_files.stored import TaskSet
from evomesh.planning.plan import Plan
from evomesh.planning.planner import make_plan
from evomesh.planning.profiles import ModelProfile
from evomesh.recipe import Recipe


def preview(
    catalog: Catalog,
    environment: str,
    recipe: Recipe,
    given: Collection[str],
    uploaded: Mapping[str, TaskSet],
    model: ModelProfile | None,
) -> Plan:
    with closing(Course(catalog.load_all(environment, recipe.mix, uploaded), recipe)) as course:
        return make_plan(recipe, given, course, uploaded, model)
