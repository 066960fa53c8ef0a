"""The `Trainer` set-up and run directories."""
