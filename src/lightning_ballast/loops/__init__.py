"""What drives a step: a Lightning Trainer, or the user's own loop."""
