"""Alembic's environment, shared by every set of migrations."""
