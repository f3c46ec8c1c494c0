"""Choose which weights to freeze, freeze them, and keep the backward pass out of the frozen layers."""
