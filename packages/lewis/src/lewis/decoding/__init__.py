"""Template-constrained beam search, and the ranking of its rewrites."""
