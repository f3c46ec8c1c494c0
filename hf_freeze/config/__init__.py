"""What the user asked for: our options, a run's settings, and the files that hold them. Nothing here imports torch."""
