"""What evomesh's services share.

The public interface is the events, routes, commands and settings. The Python modules are internal.
"""

from importlib.metadata import version

__version__ = version("evomesh")
__all__ = ["__version__"]
