"""Plugins, their file format and their lookup by name. Imports no torch."""
