"""The metrics of `evaluate`, and the copying baselines."""
