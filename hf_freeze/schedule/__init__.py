"""Which batch passes through which frozen layer when: running ahead, the cache, and a step's sweeps.

The *prefix* is the embeddings and the layers before the first that trains. Its output depends on nothing that trains,
so it can be computed early or kept. `runner.py` has a batch's way through it, from top to bottom. The later layers can
be shared only among the micro-batches of one optimizer step, and `sweeper.py` has their way.
"""
