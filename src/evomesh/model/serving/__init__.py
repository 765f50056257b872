"""Serving stored models: adapters over shared bases, and batching requests as they come."""
