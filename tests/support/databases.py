"""A service's database without the service."""

from importlib import import_module
from pathlib import Path

from evomesh.infra.messaging.mailbox import Mailbox


def migrated(service, home, url=None):
    package = import_module(service.replace("-", "_"))
    mailbox = Mailbox(service, home, bare=False, on_outgoing=print, url=url)
    mailbox.migrate(Path(package.__file__).parent / "migrations")
    return mailbox
