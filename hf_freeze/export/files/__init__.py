"""The small files beside the weights and the config."""
