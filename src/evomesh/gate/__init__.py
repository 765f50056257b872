"""Whether a model is better than another, and how sure a score is."""
