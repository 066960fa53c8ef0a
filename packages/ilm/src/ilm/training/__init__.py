"""Training a causal language model to infill."""
