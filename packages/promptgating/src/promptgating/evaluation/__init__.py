"""Evaluation of plugins, alone and in all combinations."""
