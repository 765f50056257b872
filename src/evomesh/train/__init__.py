"""The training loop, the algorithms and the learner."""
