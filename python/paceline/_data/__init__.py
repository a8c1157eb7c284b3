"""Batches, and the seeding that makes a slot independent of the worker that computes it."""
