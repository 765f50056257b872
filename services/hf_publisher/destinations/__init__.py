"""Where repositories are written. To add a destination, subclass `Destination` and list it in `DESTINATIONS`."""

from evomesh.core.settings import Settings
from hf_publisher.destinations.base import Destination, Fence
from hf_publisher.destinations.folder import LocalFolder
from hf_publisher.destinations.hub import Hub

DESTINATIONS: tuple[type[Destination], ...] = (LocalFolder, Hub)


def open_destination(settings: Settings, fence: Fence) -> Destination:
    """The destination that `EVOMESH_PUBLISH_TO` names. The default is the Hub if its token and organisation are set."""
    by_name = {destination.name: destination for destination in DESTINATIONS}
    name = settings.publish_to or (Hub.name if settings.publishes_to_hub else LocalFolder.name)
    return by_name[name](settings, fence)
