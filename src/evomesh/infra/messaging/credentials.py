"""Authentication and TLS for NATS. The settings have the names that NATS's own command uses."""

import ssl
from typing import Any

from evomesh.core.errors import Invalid
from evomesh.core.extras import require_extra
from evomesh.core.settings import Settings


def connect_options(settings: Settings) -> dict[str, Any]:
    """Files are read for each connection, so that a renewed certificate needs no restart."""
    secrets = {"token": settings.broker_token, "password": settings.nats_password}
    options: dict[str, Any] = {name: secret.get_secret_value() for name, secret in secrets.items() if secret}
    files = {"CREDS": settings.nats_creds, "CA": settings.nats_ca, "CERT": settings.nats_cert, "KEY": settings.nats_key}
    for name, file in files.items():
        if file and not file.is_file():
            raise Invalid(f"NATS_{name} names no file")
    if bool(settings.nats_user) != bool(settings.nats_password):
        raise Invalid("NATS_USER and NATS_PASSWORD go together")
    if settings.nats_user:
        options["user"] = settings.nats_user
    if settings.nats_creds:
        require_extra("nkeys", extra="cluster", purpose="NATS_CREDS")
        content = settings.nats_creds.read_bytes()
        if b"BEGIN NATS USER JWT" not in content or b"BEGIN USER NKEY SEED" not in content:
            raise Invalid("NATS_CREDS must be a file with a user's JWT and seed, as `nsc` writes it")
        options["user_credentials"] = str(settings.nats_creds)
    if settings.nats_ca or settings.nats_cert:
        try:
            context = ssl.create_default_context(cafile=settings.nats_ca)
            if settings.nats_cert:
                context.load_cert_chain(settings.nats_cert, settings.nats_key, password="")
        except ssl.SSLError as error:
            raise Invalid(f"NATS_CA, NATS_CERT and NATS_KEY must be PEM files without a passphrase: {error}") from error
        options["tls"] = context
    return options
