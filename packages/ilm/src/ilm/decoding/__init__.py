"""Prompts, constraints, search and reranking for the fills of one blank."""
