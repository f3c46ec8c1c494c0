"""Which batch passes through which frozen layer when: running ahead, and the cache.

The *prefix* is the embeddings and the layers before the first that trains. Its output depends on nothing that trains,
so it can be computed early or kept. `runner.py` has a batch's way from top to bottom.
"""
