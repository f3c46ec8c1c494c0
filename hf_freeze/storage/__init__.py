"""Where each weight is and in what form. `HeldWeights`, the one owner of a model's storage, is the way in.

A `StoragePlan` has each weight's dtype and place: the run applies it, and the planner adds it up. A `WeightSource` is
the range of a checkpoint's file that a tensor is mapped from. A `LazyWeight` is a parameter with no data, which its
`Conversion` makes from mapped tensors. A weight's *stored tensors* are what is copied for it: itself, its 4-bit
scales, or its conversion's inputs. `streamer.py` explains a *loan* and a *crossed* layer.

A trainable layer on the host has stand-ins that sum its gradient in a sweep (`HostGradients`). Clipping and the
optimizer's step send its tensors on round trips, so between those steps the host's are true.
"""
