"""Proposers: the candidate fills of a blank from each kind of model."""
