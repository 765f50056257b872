"""Where repositories are written. The destination NAME is the subclass of `Destination` in `NAME.py`."""

from importlib import import_module

from evomesh.core.settings import Settings
from hf_publisher.destinations.base import Destination, Fence


def open_destination(settings: Settings, fence: Fence) -> Destination:
    """The destination that `EVOMESH_PUBLISH_TO` names. The default is the Hub if its token and organisation are set."""
    name = settings.publish_to or ("hub" if settings.publishes_to_hub else "local")
    import_module(f"{__name__}.{name}")  # only this one, since a destination's library can be slow to load
    by_name = {destination.name: destination for destination in Destination.__subclasses__()}
    return by_name[name](settings, fence)
