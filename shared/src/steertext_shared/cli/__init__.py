"""Options, error handling and the skeleton of generating commands."""
