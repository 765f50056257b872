"""The client of a mesh, and what users write agents and environments with.

The public interface is the events, routes, commands and settings, and the names in `__all__`. The modules are internal.
"""

from importlib.metadata import version as _version

from evomesh.core.errors import EvomeshError
from evomesh.envs.base import Feedback
from evomesh.envs.interface import Environment, tool
from evomesh.sdk.async_client import AsyncClient, AsyncRun
from evomesh.sdk.client import Client
from evomesh.sdk.feedback import report_feedback
from evomesh.sdk.interface import Context, agent
from evomesh.sdk.run import Run, RunFailed

__version__ = _version("evomesh")
__all__ = [
    "AsyncClient",
    "AsyncRun",
    "Client",
    "Context",
    "Environment",
    "EvomeshError",
    "Feedback",
    "Run",
    "RunFailed",
    "__version__",
    "agent",
    "report_feedback",
    "tool",
]
