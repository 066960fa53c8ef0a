"""Metrics of style transfer."""
