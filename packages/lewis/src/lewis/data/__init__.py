"""Input rows, training corpora and the files between stages. No module here imports torch."""
