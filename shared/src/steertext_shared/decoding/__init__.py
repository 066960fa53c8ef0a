"""Decoder state, beam search and scoring."""
