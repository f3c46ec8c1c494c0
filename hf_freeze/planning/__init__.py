"""Predicting memory from a model on the meta device.

A step is traced (`tracing/`) for its `memory/` and `times/`, which give the `recipes/` that fit and their `jobs/`.
`fitting.py` has the one meaning of "fits", and the one search.
"""
