"""Input files, prompt formats and public data sets. Nothing here imports torch."""
