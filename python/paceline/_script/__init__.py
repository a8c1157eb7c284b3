"""Reads the source of a script's training loop. It runs none of the script's code."""
