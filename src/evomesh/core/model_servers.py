"""A model on an OpenAI-compatible server, as the operator describes it."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator

from evomesh.core.env_servers import ServerUrl


class ModelServer(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    url: ServerUrl = Field(repr=False)  # it may hold a password
    model: str | None = None  # by default, the name that the operator gave it
    api_key: SecretStr | None = None
    parameters: dict[str, Any] = {}  # they win over all others, and null leaves one out
    concurrency: int = Field(default=16, ge=1, le=1024)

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
