"""What the jobs share about torch and transformers models, whatever the engine."""
