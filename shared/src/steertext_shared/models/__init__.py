"""Loading models, adapters, metadata and checkpoint files."""
