"""The operator's Python: files in the plug-in folder, and entry points. Only what a run names is imported."""

import ast
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from evomesh.core.errors import Invalid
from evomesh.core.names import is_name
from evomesh.envs.interface import Environment
from evomesh.envs.python_env import PythonEnvironment
from evomesh.envs.user_errors import blame

Kind = Literal["environments", "scorers"]


class Plugins:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def described(self, kind: Kind) -> dict[str, str]:
        """Names, each with a line on what it is."""
        points = entry_points(group=f"evomesh.{kind}")
        found = {point.name: f"From the package {point.dist.name}." if point.dist else "" for point in points}
        for name, file in self._files().items():
            kinds, description = _skim(file)
            if kind in kinds:
                found[name] = description
        return found

    def environment(self, name: str) -> PythonEnvironment:
        try:
            found = self._load("environments", name)
            if isinstance(found, ModuleType):
                found = _environment_in(found)
            if not (isinstance(found, type) and issubclass(found, Environment)):
                raise Invalid("It is no subclass of evomesh.Environment.")
            return PythonEnvironment(found)
        except (Exception, SystemExit) as error:
            raise Invalid(f"The environment {name} can't be loaded. {blame(error)}") from error

    def scorer(self, name: str) -> Callable[..., Any]:
        try:
            found = self._load("scorers", name)
            score: Callable[..., Any] = found.score if isinstance(found, ModuleType) else found
        except (Exception, SystemExit) as error:
            raise Invalid(f"The scorer {name} can't be loaded. {blame(error)}") from error
        return score

    def _files(self) -> dict[str, Path]:
        if self._folder is None:
            return {}
        if not self._folder.is_dir():
            raise Invalid("EVOMESH_PLUGINS names no folder.")
        files = {path.parent.name: path for path in self._folder.glob("*/__init__.py")}
        files |= {path.stem: path for path in self._folder.glob("*.py")}
        return {name: files[name] for name in sorted(files) if is_name(name) and not name.startswith("_")}

    def _load(self, kind: Kind, name: str) -> Any:
        file = self._files().get(name)
        if file is None or kind not in _skim(file)[0]:
            return entry_points(group=f"evomesh.{kind}")[name].load()
        if str(self._folder) not in sys.path:
            sys.path.append(str(self._folder))  # last, so that its files shadow no library
        # Read anew for each run, so an edit needs no restart.
        module_name = f"evomesh_plugin_{name.replace('.', '_')}"
        for loaded in [key for key in sys.modules if key.partition(".")[0] == module_name]:
            del sys.modules[loaded]
        spec = spec_from_file_location(module_name, file)
        assert spec
        sys.modules[module_name] = module = module_from_spec(spec)
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
        return module


def _environment_in(module: ModuleType) -> type[Environment]:
    classes = {value for value in vars(module).values() if isinstance(value, type) and issubclass(value, Environment)}
    own = {kind for kind in classes if kind.__module__.startswith(module.__name__)} or classes - {Environment}
    leaves = [kind for kind in own if not any(other is not kind and issubclass(other, kind) for other in own)]
    if len(leaves) != 1:
        names = ", ".join(sorted(kind.__name__ for kind in leaves)) or "none"
        raise Invalid(f"Its file must hold one subclass of evomesh.Environment, and has {names}.")
    return leaves[0]


def _skim(file: Path) -> tuple[set[Kind], str]:
    """What a file seems to hold, without running it. One that can't be read says why once it is loaded."""
    with suppress(SyntaxError, ValueError, OSError):
        tree = ast.parse(file.read_bytes())
        classes = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.bases]
        functions = {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
        kinds: set[Kind] = {"scorers"} if "score" in functions else set()
        if (
            any(not kinds or "Environment" in ast.dump(base) for node in classes for base in node.bases)
            or file.name == "__init__.py"
        ):
            kinds.add("environments")
        texts = filter(None, (ast.get_docstring(tree), *map(ast.get_docstring, classes)))
        return kinds, next(texts, "").partition("\n")[0]
    return {"environments", "scorers"}, "It can't be read as Python."
