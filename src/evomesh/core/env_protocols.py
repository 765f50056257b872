"""The protocols of environment servers. `PROTOCOLS` is the one list of them.

It lies here, and names its clients as strings, because the settings are checked against it without loading a client.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from evomesh.core.env_dialects import DIALECTS


@dataclass(frozen=True)
class EnvProtocol:
    name: str
    client: str  # "module:Class", a subclass of RemoteEnvironment that takes the server's entry
    dialects: tuple[str, ...]  # the values of a server's `dialect` that select this protocol
    requires: tuple[str, ...] = ()  # modules that the client imports, and that only the extra `server` installs


PROTOCOLS = (
    EnvProtocol("AgentGym", "evomesh.envs.servers.agentgym:AgentGym", dialects=tuple(DIALECTS)),
    EnvProtocol("OpenEnv", "evomesh.envs.servers.openenv:OpenEnv", dialects=("openenv",), requires=("websockets",)),
)

PROTOCOL_OF_DIALECT: Mapping[str, EnvProtocol] = {
    dialect: protocol for protocol in PROTOCOLS for dialect in protocol.dialects
}
