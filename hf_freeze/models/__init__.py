"""Helpers for torch, transformers and PEFT models that do not depend on the training engine."""
