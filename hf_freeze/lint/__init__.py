"""The lint rules, which judge a run's effective settings. Only `observed` imports torch."""
