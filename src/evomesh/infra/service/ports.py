"""Taking a port, with a plain message when that fails."""

import errno
import socket

from evomesh.core.errors import Invalid, Unavailable


def listen(host: str, port: int, purpose: str, advice: str) -> socket.socket:
    if not 0 < port < 65536:
        raise Invalid(f"{port}, for {purpose}, is not a port. {advice}")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise Unavailable(f"Port {port}, for {purpose}, is taken. {advice}") from error
        raise Unavailable(f"Can't listen on {host}:{port} for {purpose}: {error.strerror}") from error
