"""Optional dependencies. The base install is only the SDK and the client commands."""

from importlib.util import find_spec

from evomesh.core.errors import Invalid


def require_extra(*modules: str, extra: str, purpose: str) -> None:
    """Raise an error that names the extra, unless all of these top-level modules are installed."""
    if not all(find_spec(module) for module in modules):
        raise Invalid(f"{purpose} needs the `{extra}` extra. Install evomesh with `[{extra}]`.")
