"""Which batch passes through which frozen layer when: running ahead, and the cache."""
