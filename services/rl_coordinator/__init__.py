"""The rl-coordinator: it owns runs and their trajectories, and hands the training to workers."""
