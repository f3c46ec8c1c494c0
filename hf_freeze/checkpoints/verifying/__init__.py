"""Judging a save, and the run that makes it."""
