"""Whether a Hugging Face token is fit to publish."""

from typing import Any

from evomesh.errors import Invalid


def require_write_access(account: dict[str, Any], org: str) -> None:
    """`account` is what the Hub answers to `whoami`."""
    role = account.get("auth", {}).get("accessToken", {}).get("role")
    names = {one["name"].lower() for one in (account, *account.get("orgs", ()))}
    if role == "read":
        raise Invalid("HF_TOKEN may only read. Publishing needs a token that may write.")
    if org.lower() not in names and role != "fineGrained":  # such a token need not list its organisations
        raise Invalid(f"HF_TOKEN is {account['name']}'s, who is no member of HF_ORG ({org}).")
