"""Models on other servers, as the operator describes them."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator

from evomesh.core.env_servers import ServerUrl


class _Server(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    url: ServerUrl = Field(repr=False)  # it may hold a password
    api_key: SecretStr | None = None

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: str) -> str:
        if not url.startswith("http"):
            raise ValueError("must be an address such as http://127.0.0.1:8000/v1")
        return url.removesuffix("/chat/completions")

    @field_validator("api_key")
    @classmethod
    def _is_valid_in_header(cls, key: SecretStr | None) -> SecretStr | None:
        text = key.get_secret_value().strip() if key else ""
        if not (text.isascii() and text.isprintable()):
            raise ValueError("must be printable ASCII")
        return SecretStr(text) if text else None


class ModelServer(_Server):
    """Any server that is compatible with OpenAI's."""

    model: str | None = None  # by default, the name that the operator gave it
    parameters: dict[str, Any] = {}  # they win over all others, and null leaves one out
    concurrency: int = Field(default=16, ge=1, le=1024)


class VllmServer(_Server):
    """A vLLM server that has a base model, and loads our adapters from a folder."""

    folder: Path  # where adapters are written
    server_folder: str | None = None  # where the server sees that folder, if elsewhere
    champions: bool = False
    concurrency: int = Field(default=256, ge=1, le=1024)

    @field_validator("folder")
    @classmethod
    def _absolute(cls, folder: Path) -> Path:
        return folder.expanduser().absolute()

    def path_on_server(self, subfolder: str) -> str:
        return f"{(self.server_folder or str(self.folder)).rstrip('/')}/{subfolder}"
