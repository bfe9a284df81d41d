"""The diagnosis rules. Each is a function from a run's evidence and its own thresholds to findings."""
