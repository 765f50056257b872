"""Whether a Hugging Face token is fit to publish."""

from typing import Any

from evomesh.core.errors import Invalid


def require_write_access(account: dict[str, Any], org: str) -> None:
    """`account` is what the Hub answers to `whoami`."""
    token = account.get("auth", {}).get("accessToken", {})
    if token.get("role") == "read":
        raise Invalid("HF_TOKEN may only read. Publishing needs a token that may write.")
    roles = {entity["name"].lower(): entity.get("roleInOrg") for entity in (account, *account.get("orgs", ()))}
    if roles.get(org.lower()) == "read":
        raise Invalid(f"HF_TOKEN is {account['name']}'s, who may only read in HF_ORG ({org}).")
    if token.get("role") == "fineGrained":  # such a token need not list its organisations
        scopes = token.get("fineGrained", {}).get("scoped", ())
        if not any(_belongs_to(scope["entity"], org) and "repo.write" in scope["permissions"] for scope in scopes):
            raise Invalid(f"HF_TOKEN is fine-grained, and lacks write access to the repositories of HF_ORG ({org}).")
    elif org.lower() not in roles:
        raise Invalid(f"HF_TOKEN is {account['name']}'s, who is no member of HF_ORG ({org}).")


def _belongs_to(entity: dict[str, Any], org: str) -> bool:
    """The Hub may leave an organisation's name out."""
    return entity.get("type") in ("user", "org") and str(entity.get("name", org)).lower() == org.lower()
