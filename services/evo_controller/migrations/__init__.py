"""Migrations of the controller's tables."""
