"""Leasing runs to workers."""
