"""A worker's model and optimizers, as the library's segments and state tree."""
