"""Which save is exported, and on which base."""
