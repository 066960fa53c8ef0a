"""Training of plugins and classifiers."""
