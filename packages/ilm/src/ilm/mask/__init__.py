"""Masks, which select the spans of a document that become blanks, and the syntax of blanks."""
