"""Shared types and helpers: messages, tasks, the run config, settings, errors, redaction and statistics."""
