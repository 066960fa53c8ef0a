"""Plugins on a transformers model that the caller owns."""
