"""Metrics for generated text. `overlap` needs the `eval` extra."""
