"""The worker's side of async mode, in which parameter servers own the weights."""
