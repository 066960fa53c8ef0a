"""What the steertext packages have in common: text, metrics and compute."""
