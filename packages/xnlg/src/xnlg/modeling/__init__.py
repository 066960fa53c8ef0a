"""The encoder-decoder, its tokenizers, and its initialization and serialization."""
