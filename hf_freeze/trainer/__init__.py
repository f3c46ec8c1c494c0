"""The jobs wired into Trainer. Only `internals` reaches into it."""
