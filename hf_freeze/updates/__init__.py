"""How an optimizer's update enters a 16-bit weight."""
