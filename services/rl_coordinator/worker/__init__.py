"""A worker: it asks the coordinator for a run, trains it, and keeps no state of its own."""
