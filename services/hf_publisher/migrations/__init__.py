"""Migrations of the publisher's tables."""
