"""The stages of training. They need the `train` extra."""
