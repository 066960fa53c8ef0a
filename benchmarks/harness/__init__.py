"""The features that speed.py measures, their inputs, and their peers."""
