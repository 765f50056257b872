"""The worker: it claims runs and trains them."""
