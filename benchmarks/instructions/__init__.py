"""The modules of neurologic_instructions.py."""
