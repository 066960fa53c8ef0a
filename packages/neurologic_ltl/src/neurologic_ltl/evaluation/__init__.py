"""Metrics, and a grid search over decoding settings. Both need the `eval` extra."""
