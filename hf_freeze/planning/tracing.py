"""One forward and backward pass on stand-ins for the weights, through one layer of each role."""

import gc
from collections.abc import Hashable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from ..freezing.backward import BackwardStop
from ..freezing.selection import Selection
from ..models.adapters import without_input_casts
from ..models.meta import without_upstream_logs
from ..models.patching import replaced
from ..models.torch_internals import own_parameters
from ..models.tree import hidden_state, parameters_by_name, text_config
from ..storage.held_weights import HeldWeights
from .activations import AFTER, BEFORE, HEAD, PACKED, Step
from .allocations import AllocationLog, Event
from .fused_kernels import fused_loss, liger_layers, quantized_matmul
from .gpu_kernels import as_on_a_gpu


def trace_step(
    model: nn.Module, step: Step, selection: Selection, roles: list[Hashable], dtypes: dict[str, torch.dtype]
) -> list[Event]:
    """`model` is on the meta device. Its code runs on stand-ins, so a process that trains must not call this."""
    log = AllocationLog()
    stack = model.get_submodule(selection.stack.path)
    last_of_each = {role: index for index, role in enumerate(roles)}
    traced = {index: role for role, index in last_of_each.items()}
    layers, last = list(stack.named_children()), [None]
    with ExitStack() as undo, without_upstream_logs():
        # The other layers go first, so that nothing below has to walk through them.
        for index, (name, layer) in enumerate(layers):
            setattr(stack, name, layer if index in traced else _Probe(layer, log, None, last))
            undo.callback(setattr, stack, name, layer)
        for module in model.modules():
            module.training = True  # train() would also fetch kernels for the device
        _stand_in_weights(model, step.narrowed, undo, log, set(selection.trainable), dtypes)
        if any(step.checkpointed):
            switch = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
            getattr(model, f"{switch}_checkpointing_enable")()
            undo.callback(getattr(model, f"{switch}_checkpointing_disable"))
            for index, layer in enumerate(stack.children()):
                layer.gradient_checkpointing = step.checkpoints(index)
        if step.liger_layers:
            undo.enter_context(liger_layers(model))
        if step.autocast and PACKED in dtypes.values():
            undo.enter_context(without_input_casts(model))
        if selection.frozen:
            undo.callback(BackwardStop(model, selection.stack).remove)
        for index, role in traced.items():
            name, layer = layers[index]
            setattr(stack, name, _Probe(layer, log, role, last, index == len(roles) - 1))
            undo.callback(setattr, stack, name, layer)  # first, since a probe hides its layer from the other undoings
        if step.on_gpu:
            undo.enter_context(as_on_a_gpu(step.has_flash_attention))
        # A collection in mid-step would release tensors at a moment that a real run does not.
        undo.callback(gc.enable if gc.isenabled() else gc.disable)
        gc.disable()
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.enter_context(torch.enable_grad())
        _run_step(model, step, log)
        return list(log.events)


def _stand_in_weights(
    model: nn.Module,
    narrows: bool,
    undo: ExitStack,
    log: AllocationLog,
    trainable: set[str],
    dtypes: dict[str, Any],
) -> None:
    names = {id(weight): name for name, weight in parameters_by_name(model).items()}
    stand_ins: dict[str, torch.Tensor] = {}
    narrowed, masters = [], []
    for module in model.modules():
        table = own_parameters(module)
        undo.callback(table.update, dict(table))
        for attribute, weight in list(module.named_parameters(recurse=False)):
            name = names[id(weight)]
            dtype = weight.dtype if dtypes[name] == PACKED else dtypes[name]
            if dtypes[name] == PACKED and weight.ndim == 2:
                undo.enter_context(replaced(module, "forward", partial(quantized_matmul, module)))
            if name not in stand_ins:
                stand_ins[name] = log.like(weight.to(dtype)).requires_grad_(name in trainable)
                if name in trainable:
                    stand_ins[name].register_post_accumulate_grad_hook(log.finish_gradient)
            table[attribute] = stand_ins[name]
            if narrows and dtype.itemsize < weight.dtype.itemsize:
                narrowed.append(stand_ins[name])
            if narrows and dtype.itemsize > weight.dtype.itemsize and name in trainable:
                masters.append(stand_ins[name])
        for attribute, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_meta:
                zeros = torch.zeros((), dtype=buffer.dtype).expand(buffer.shape)
                stand_in = log.like(buffer) if buffer.is_floating_point() else zeros
                undo.enter_context(replaced(module, attribute, stand_in))
    held = HeldWeights()
    held.keep_exact(model, narrowed)
    held.autocast_experts(model, masters)
    undo.callback(held.detach)


def _run_step(model: nn.Module, step: Step, log: AllocationLog) -> None:
    vocabulary = getattr(text_config(model), "vocab_size", 2)
    ids = torch.full((step.batch_size, step.seq_len), min(7, vocabulary - 1))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    inputs["attention_mask"][-1, -1] = not step.padded
    log.segment = BEFORE
    with log:
        with torch.autocast("cpu", step.autocast, enabled=step.autocast is not None):
            outputs = (
                _with_fused_loss(model, step.fused_loss, inputs)
                if step.fused_loss
                else model(**inputs, labels=ids.clone())
            )
        # accelerate widens what a mixed-precision model returns.
        widened = outputs["logits"].float() if step.autocast and outputs.get("logits") is not None else None
        loss = outputs["loss"]
        del outputs, widened
        loss.backward()


def _with_fused_loss(model: nn.Module, kind: str, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    head, losses = model.get_output_embeddings(), []

    def project(hidden: torch.Tensor) -> torch.Tensor:
        losses.append(fused_loss(kind, hidden, head.weight))
        return hidden[..., :1].detach()

    with replaced(head, "forward", project):
        model(**inputs, use_cache=False)
    return {"loss": losses.pop()}


class _Probe(nn.Module):
    """Marks a traced layer's segments, and passes the hidden state straight through the others."""

    def __init__(
        self, layer: nn.Module, log: AllocationLog, role: Hashable | None, last_form: list[Any], is_last: bool = False
    ) -> None:
        super().__init__()
        self.__dict__.update(layer=layer, log=log, role=role, last_form=last_form, is_last=is_last)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["layer"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hidden = hidden_state((args, kwargs))
        if self.role is None:
            return hidden if self.last_form[0] is None else (hidden, *self.last_form[0])
        if self.log.segment == BEFORE and hidden is not None and hidden.grad_fn is not None:
            hidden.register_hook(partial(self._enter, AFTER))
        self._enter(("forward", self.role))
        output = self.layer(*args, **kwargs)
        self.last_form[0] = output[1:] if isinstance(output, tuple) else None
        result = hidden_state(output)
        if result is not None and result.requires_grad:
            result.register_hook(partial(self._enter, ("backward", self.role)))
        if self.is_last:
            self.log.disown(result)  # of all the layers of this role, only its output reaches the head
            self._enter(HEAD)
        return output

    def _enter(self, segment: Any, _gradient: Any = None) -> None:
        self.log.segment = segment
