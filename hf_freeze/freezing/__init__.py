"""Choose which weights to freeze, freeze them, and keep the backward pass out of the frozen layers.

A `Selection` has the weights and layers that freeze and train. The run, the report and the planner all read it.
"""
