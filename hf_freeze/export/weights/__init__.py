"""The weights: read, merged, rounded and laid out a block at a time."""
