"""The step engine, which runs the protocol of a step for any training loop that calls it."""
