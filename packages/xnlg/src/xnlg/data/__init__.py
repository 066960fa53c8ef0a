"""Input files, the prepared data directory, and noise functions. No module here imports torch."""
