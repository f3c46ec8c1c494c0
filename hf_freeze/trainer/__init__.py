"""The jobs wired into Trainer. `train.py` orders them, and only `internals.py` and `behaviour.py` reach into Trainer.

No callback event comes before the model is placed, before the optimizer is built, or around a save. So
`entry_points.py` wraps five methods of its class, and train() the steps that `internals.py` lists.

- In `__init__` or `model_init`, the model is frozen, narrowed or streamed before it is placed, since it may not fit.
- `train()` chooses a sound checkpoint and N, lets train what tokens need and makes fp32 masters. Only then does it
  load, which would otherwise round the masters.
- As the loop is entered there is no optimizer or engine yet: the run is linted, and the engine's settings are mended.
- At `on_train_begin` the model is in its final wrappers: the engine is audited, backward is stopped, the optimizer is
  set to step in parts, and the weights are fingerprinted.
- The first optimizer step audits the gradients, before they are cleared.
- A checkpoint is written, verified and recorded before it is pushed or an older one is deleted.
- On its return, train() prints the summary, restores the dtypes and removes the hooks.
"""
