"""Where each weight is and in what form. `HeldWeights` is the way in."""
