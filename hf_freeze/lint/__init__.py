"""Judging the effective settings of a run. Only `observed` touches torch."""
