"""The frozen part of a model: how its weights are held, and where its output comes from."""
