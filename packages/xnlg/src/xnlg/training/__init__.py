"""The two stages of pre-training, and fine-tuning."""
