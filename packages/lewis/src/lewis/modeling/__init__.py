"""The classifier and the tagger, their tokenization, and the loading of all models."""
