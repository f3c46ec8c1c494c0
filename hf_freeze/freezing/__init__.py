"""Choosing what to freeze, freezing it, and making it cost nothing."""
