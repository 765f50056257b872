"""Clients of environment servers. `core/env_protocols.py` lists them."""
