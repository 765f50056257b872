"""The training engine: a model and an environment in, episodes and weights out. It needs the `train` extra."""
