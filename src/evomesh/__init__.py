"""The library of evomesh, and what users write agents and environments with.

The public interface is the events, routes, commands and settings, and the names in `__all__`. The modules are internal.
"""

from importlib.metadata import version as _version

from evomesh.envs.base import Feedback
from evomesh.envs.interface import Environment, tool
from evomesh.sdk.feedback import report_feedback
from evomesh.sdk.interface import Context, agent

__version__ = _version("evomesh")
__all__ = ["Context", "Environment", "Feedback", "__version__", "agent", "report_feedback", "tool"]
