"""How an optimizer's update enters a weight that is in 16 bits, or on the host."""
