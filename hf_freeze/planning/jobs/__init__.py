"""What a written job holds beside its recipe: the user's data, its chat format, and what keeps a run in order."""
