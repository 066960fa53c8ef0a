"""The blanks and the systems of `ilm_blanks.py`."""
