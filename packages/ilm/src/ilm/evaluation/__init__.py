"""Perplexity of masked text, and the results that the paper reports."""
