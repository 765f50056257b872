"""The worker: it claims runs and trains them, and serves models while it is idle."""
