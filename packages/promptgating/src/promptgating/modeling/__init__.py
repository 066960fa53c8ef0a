"""Plugin layers for a stock encoder-decoder."""
