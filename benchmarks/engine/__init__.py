"""The modules of neurologic_engine.py."""
