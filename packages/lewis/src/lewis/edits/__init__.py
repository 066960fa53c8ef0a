"""Words, edit operations, templates and detokenization. No module here imports torch."""
