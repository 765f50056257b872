"""Running episodes with a model, in a mixture of environments."""
