"""The shell of a process: HTTP, health, metrics and access."""
