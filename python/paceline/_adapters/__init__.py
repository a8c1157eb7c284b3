"""What the adapters for Trainer and for Lightning have in common."""
