"""Predicting memory from a model on the meta device."""
