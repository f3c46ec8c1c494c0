"""Saving and loading without losing work: slim saves, and saves over older ones."""
