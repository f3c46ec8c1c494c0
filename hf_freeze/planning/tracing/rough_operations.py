"""A micro-batch's operations by a formula, for when there is no trace."""

import math
from collections import Counter
from collections.abc import Collection

from torch import nn

from ...engines.tensors import full_shape
from ...freezing.selection import Selection, Selector
from ...models.tree import text_config
from ..memory.activation_peak import Step
from ..times.tokens_per_copy import share_of_experts_per_token
from .operations import Operation, Operations, Work, matmul, moving

# How often norms, activations and casts read or write each input and output of a matrix, and the loss each logit.
_TOUCHES_OF_AN_ACTIVATION = 3
_BYTES_FOR_A_LOGIT = 40


def rough_work(
    model: nn.Module, selector: Selector, experts: Collection[str], selection: Selection, step: Step, item_size: int
) -> Work:
    """Count a product for each matrix in each pass, attention, and some traffic for all that lies between them."""
    config = text_config(model)
    tokens = step.batch_size * step.seq_len
    hidden_size = getattr(config, "hidden_size", 0)
    attention = Operation("attention", 2 * tokens * step.seq_len * hidden_size, 0)
    expert_share = share_of_experts_per_token(model)
    trainable = set(selection.trainable)

    forward, backward = [], []
    for index, names in enumerate(selector.layers):
        one_pass: Operations = Counter([attention])
        weight_gradients: Operations = Counter()
        for name in names:
            shape = full_shape(selector.weights[name])
            if len(shape) < 2:
                continue
            *stacked, columns, inner = shape
            matrices = math.prod(stacked)
            rows = tokens * expert_share if name in experts else tokens
            product = matmul(rows, inner, columns, item_size)
            one_pass[product] += matrices
            one_pass[moving(_TOUCHES_OF_AN_ACTIVATION * rows * (inner + columns) * item_size)] += matrices
            if name in trainable:
                weight_gradients[product] += matrices
        forward.append(one_pass)
        going_back: Operations = Counter()
        if index >= selection.first_crossed:
            going_back = one_pass + weight_gradients + Counter([attention])
            if step.checkpoints(index):
                going_back += one_pass
        backward.append(going_back)

    vocabulary = getattr(config, "vocab_size", 0)
    outside = Counter({matmul(tokens, hidden_size, vocabulary, item_size): 3})
    if not step.fused_loss:
        outside[moving(_BYTES_FOR_A_LOGIT * tokens * vocabulary)] += 1
    return Work(forward, backward, outside)
