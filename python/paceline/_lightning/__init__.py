"""The adapter for Lightning. Each worker's Trainer believes that it is alone."""
