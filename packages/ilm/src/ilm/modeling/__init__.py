"""Token sequences for each task, and the files of a trained model."""
