"""Reading, preprocessing and labelling of examples. Imports no torch."""
