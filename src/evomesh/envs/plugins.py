"""The operator's Python: files in the plug-in folder, and entry points. Only what a run names is imported."""

import ast
import sys
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

from evomesh.core.errors import Invalid
from evomesh.core.names import is_name
from evomesh.envs.interface import Environment
from evomesh.envs.python_env import PythonEnvironment
from evomesh.envs.user_errors import describe_error

Kind = Literal["environments", "scorers", "teachers"]

_FUNCTIONS: Mapping[Kind, str] = {"scorers": "score", "teachers": "teach"}  # what a file of that kind defines


class _Contents(NamedTuple):
    kinds: set[Kind]
    description: str


class Plugins:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def descriptions(self, kind: Kind) -> dict[str, str]:
        """Each plug-in's name, with a line on what it is. None of their code is run."""
        descriptions = {}
        for point in entry_points(group=f"evomesh.{kind}"):
            descriptions[point.name] = f"From the package {point.dist.name}." if point.dist else ""
        for name, file in self._files().items():
            contents = _scan(file)
            if kind in contents.kinds:
                descriptions[name] = contents.description
        return descriptions

    def environment(self, name: str) -> PythonEnvironment:
        try:
            plugin = self._load("environments", name)
            if isinstance(plugin, ModuleType):
                plugin = _environment_in(plugin)
            if not (isinstance(plugin, type) and issubclass(plugin, Environment)):
                raise Invalid("It is no subclass of evomesh.Environment.")
            return PythonEnvironment(plugin)
        except (Exception, SystemExit) as error:
            raise Invalid(f"The environment {name} can't be loaded. {describe_error(error)}") from error

    def function(self, kind: Kind, name: str) -> Callable[..., Any]:
        try:
            plugin = self._load(kind, name)
            function: Callable[..., Any] = (
                getattr(plugin, _FUNCTIONS[kind]) if isinstance(plugin, ModuleType) else plugin
            )
        except (Exception, SystemExit) as error:
            raise Invalid(f"The {kind.removesuffix('s')} {name} can't be loaded. {describe_error(error)}") from error
        return function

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
        if file is None or kind not in _scan(file).kinds:
            return entry_points(group=f"evomesh.{kind}")[name].load()
        if str(self._folder) not in sys.path:
            sys.path.append(str(self._folder))  # last, so that its files shadow no library
        # Read anew for each run, so an edit needs no restart.
        module_name = f"evomesh_plugin_{name.replace('.', '_')}"
        for imported in [key for key in sys.modules if key.partition(".")[0] == module_name]:
            del sys.modules[imported]
        spec = spec_from_file_location(module_name, file)
        assert spec
        module = module_from_spec(spec)
        sys.modules[module_name] = module
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
        return module


def _environment_in(module: ModuleType) -> type[Environment]:
    """The most derived environment class that the module defines, or imports if it defines none."""
    classes = {value for value in vars(module).values() if isinstance(value, type) and issubclass(value, Environment)}
    defined_here = {cls for cls in classes if cls.__module__.startswith(module.__name__)}
    candidates = defined_here or classes - {Environment}
    bases = {base for cls in candidates for base in cls.__mro__[1:]}
    leaves = candidates - bases
    if len(leaves) != 1:
        names = ", ".join(sorted(cls.__name__ for cls in leaves)) or "none"
        raise Invalid(f"Its file must hold one subclass of evomesh.Environment, and has {names}.")
    return leaves.pop()


def _scan(file: Path) -> _Contents:
    """What a file seems to hold, without running it."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, OSError):
        # It is listed all the same, so that loading it gives the error.
        return _Contents({"environments", *_FUNCTIONS}, "It can't be read as Python.")
    subclasses = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.bases]
    functions = {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}

    kinds = {kind for kind, function in _FUNCTIONS.items() if function in functions}
    if kinds:
        # Such a file may have classes of its own.
        has_environment = any("Environment" in ast.dump(base) for node in subclasses for base in node.bases)
    else:
        has_environment = bool(subclasses)
    if has_environment or file.name == "__init__.py":
        kinds.add("environments")

    docstrings = [ast.get_docstring(tree), *map(ast.get_docstring, subclasses)]
    docstring = next((text for text in docstrings if text), "")
    return _Contents(kinds, docstring.partition("\n")[0])
