"""Addresses: telling loopback from other hosts, and removing credentials for display."""

import re
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


def is_local_url(url: str) -> bool:
    """Such a URL must bypass any HTTP proxy, which could not reach it."""
    return is_loopback(urlsplit(url).hostname or "")


def without_secrets(url: str) -> str:
    return re.sub(r"(^|//|,)[^/,]*@", r"\1", url)


def dashboard_link(url: str, *parts: str) -> str:
    """A page of the dashboard at the coordinator's `url`."""
    url = url if "://" in url else f"http://{url}"
    return f"{without_secrets(url).rstrip('/')}/#/{'/'.join(parts)}"
