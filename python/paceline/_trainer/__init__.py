"""The adapter for Hugging Face's Trainer. Each worker's Trainer believes that it is alone."""
