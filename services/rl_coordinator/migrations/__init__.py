"""Migrations of the coordinator's tables."""
