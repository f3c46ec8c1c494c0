"""The search for the runs that a machine can hold."""
