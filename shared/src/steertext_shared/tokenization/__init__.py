"""Words, sentences and token bytes."""
