"""Checks of a script's habits, which refuse those that would train a wrong model."""
