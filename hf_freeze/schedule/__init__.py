"""Which batch passes through which frozen layer when: sweeps, and the cache.

A *sweep* takes several batches through the layers, a layer at a time, so that they share each streamed layer's copy.
`sweeper.py` has a batch's way through that, from top to bottom.

The *prefix* is the embeddings and the layers before the first that trains. Its output depends on nothing that trains,
so a sweep may compute it for the batches of later steps too, and the cache may keep it.

In a streamed step, `BatchQueue` sees Trainer's real batches and predicts later ones on the side. `Sweeper` runs a
`Sweep` over those that `MemberChoice` picks; one with a cached prefix enters after it. Activations wait in the
`WaitingRoom`, and DDP reduces after the sweep's backward. The *control pass* is one batch in the model's own loop,
whose result the first sweep must repeat.
"""
