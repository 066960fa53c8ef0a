"""Language codes, tokenization and punctuation. No module here imports torch."""
