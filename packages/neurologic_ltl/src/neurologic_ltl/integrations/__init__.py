"""Hooks for transformers' `generate`."""
