"""`hf-freeze export`: from a checkpoint or an adapter to a folder that needs no hf_freeze."""
