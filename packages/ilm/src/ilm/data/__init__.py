"""Input rows, corpora and masked examples."""
