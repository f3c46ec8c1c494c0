"""Tracing one step on fake tensors, for what it allocates and computes."""
