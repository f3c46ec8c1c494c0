"""Reading, verifying, recording and slimming saved models."""
