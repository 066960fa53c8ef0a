"""`Generator`, and `Translator`, which applies a translating `Generator` to whole examples."""
