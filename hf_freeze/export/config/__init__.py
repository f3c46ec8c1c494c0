"""Reading a model's config as some class, and writing it in its base's spelling."""
