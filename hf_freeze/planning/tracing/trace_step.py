"""One forward and backward pass on stand-ins for the weights, through one layer of each role."""

import gc
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ...freezing.backward import BackwardStop
from ...freezing.selection import Selection
from ...models.adapters import without_input_casts
from ...models.meta import without_upstream_logs
from ...models.patching import around, replaced
from ...models.torch_internals import own_parameters
from ...models.tree import hidden_state, parameters_by_name, text_config
from ...storage.recast_weights import RecastWeights
from ..memory.activation_peak import AFTER, BEFORE, HEAD, PACKED, Role, Step
from .allocation_log import AllocationLog, TracedStep
from .fused_kernels import fused_loss, liger_layers, quantized_matmul
from .gpu_kernels import as_on_a_gpu


def trace_step(
    model: nn.Module, step: Step, selection: Selection, roles: list[Role], dtypes: dict[str, torch.dtype]
) -> TracedStep:
    """Return the allocations, releases and operations of one step of a model on the meta device.

    The model's code runs on fake tensors, so a process that trains must not call this.
    """
    log = AllocationLog()
    stack = model.get_submodule(selection.stack.path)
    layers = list(stack.named_children())
    last_layer_of_role = {role: index for index, role in enumerate(roles)}
    traced_indices = set(last_layer_of_role.values())
    output_form = _OutputForm()
    with ExitStack() as undo, without_upstream_logs():
        # The other layers are skipped first, so that nothing below has to walk through them.
        for index, (name, layer) in enumerate(layers):
            if index not in traced_indices:
                setattr(stack, name, _SkippedLayer(layer, output_form))
            undo.callback(setattr, stack, name, layer)
        for module in model.modules():
            module.training = True  # train() would also fetch kernels for the device
        _use_fake_weights(model, step, set(selection.trainable), dtypes, log, undo)
        if any(step.checkpointed):
            _enable_checkpointing(model, stack, step, undo)
        if step.liger_layers:
            undo.enter_context(liger_layers(log, model))
        if step.autocast and PACKED in dtypes.values():
            undo.enter_context(without_input_casts(model))
        if selection.frozen:
            undo.callback(BackwardStop(model, selection.stack).remove)
        for role, index in last_layer_of_role.items():
            name, layer = layers[index]
            setattr(stack, name, _TracedLayer(layer, output_form, log, role, is_last=index == len(roles) - 1))
            # This is undone first, since the wrapper hides its layer from the other undoings.
            undo.callback(setattr, stack, name, layer)
        if step.on_gpu:
            undo.enter_context(as_on_a_gpu(step.has_flash_attention))
        # A collection in mid-step would release tensors at a moment that a real run does not.
        if gc.isenabled():
            undo.callback(gc.enable)
            gc.disable()
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.enter_context(torch.enable_grad())
        _run_step(model, step, log)
        return TracedStep(list(log.events), dict(log.operations))


def _enable_checkpointing(model: nn.Module, stack: nn.Module, step: Step, undo: ExitStack) -> None:
    """Switch gradient checkpointing on for the layers that the step checkpoints, until `undo` closes."""
    if hasattr(model, "activation_checkpointing_enable"):
        model.activation_checkpointing_enable()
        undo.callback(model.activation_checkpointing_disable)
    else:
        model.gradient_checkpointing_enable()
        undo.callback(model.gradient_checkpointing_disable)
    for index, layer in enumerate(stack.children()):
        layer.gradient_checkpointing = step.checkpoints(index)


def _use_fake_weights(
    model: nn.Module,
    step: Step,
    trainable: set[str],
    dtypes: dict[str, torch.dtype],
    log: AllocationLog,
    undo: ExitStack,
) -> None:
    """Replace the model's weights and buffers by fake tensors, and cast them for each call as a real run would."""
    names = {id(weight): name for name, weight in parameters_by_name(model).items()}
    fakes: dict[str, torch.Tensor] = {}  # tied weights share one
    narrowed, masters = [], []
    for module in model.modules():
        table = own_parameters(module)
        undo.callback(table.update, dict(table))
        for attribute, weight in list(module.named_parameters(recurse=False)):
            name = names[id(weight)]
            dtype = dtypes[name]
            if dtype == PACKED:
                dtype = weight.dtype
                if weight.ndim == 2:
                    undo.enter_context(around(module, "forward", partial(quantized_matmul, log, module)))
            if name not in fakes:
                fakes[name] = _fake_weight(weight.to(dtype), name in trainable, log)
            table[attribute] = fakes[name]
            if step.recast_by_us and dtype.itemsize < weight.dtype.itemsize:
                narrowed.append(fakes[name])
            if step.recast_by_us and dtype.itemsize > weight.dtype.itemsize and name in trainable:
                masters.append(fakes[name])
        for attribute, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_meta:
                undo.enter_context(replaced(module, attribute, _stand_in_for_buffer(buffer, log)))
    held = RecastWeights()
    held.keep_exact(model, narrowed)
    held.autocast_experts(model, masters)
    undo.callback(held.remove_hooks)


def _fake_weight(weight: torch.Tensor, trains: bool, log: AllocationLog) -> torch.Tensor:
    """Return a fake tensor like the weight. If it trains, it tells the log when its gradient is complete."""
    fake = nn.Parameter(log.like(weight), requires_grad=trains)  # LoRA on fused experts parametrizes it
    if trains:
        fake.register_post_accumulate_grad_hook(log.finish_gradient)
    return fake


def _stand_in_for_buffer(buffer: torch.Tensor, log: AllocationLog) -> torch.Tensor:
    """Return a fake tensor for a floating-point buffer, and real zeros for any other, which a model may branch on."""
    if buffer.is_floating_point():
        return log.like(buffer)
    return torch.zeros((), dtype=buffer.dtype).expand(buffer.shape)


def _run_step(model: nn.Module, step: Step, log: AllocationLog) -> None:
    """Run one forward and backward pass on a made-up batch, under the log."""
    vocabulary = getattr(text_config(model), "vocab_size", 2)
    ids = torch.full((step.batch_size, step.seq_len), min(7, vocabulary - 1))
    mask = torch.ones_like(ids)
    if step.padded:
        mask[-1, -1] = 0
    inputs = {"input_ids": ids, "attention_mask": mask}
    log.segment = BEFORE
    with log:
        with torch.autocast("cpu", step.autocast, enabled=step.autocast is not None):
            if step.fused_loss:
                outputs = _forward_with_fused_loss(log, model, step.fused_loss, inputs)
            else:
                outputs = model(**inputs, labels=ids.clone())
        fp32_logits = None
        if step.autocast and outputs.get("logits") is not None:
            fp32_logits = outputs["logits"].float()  # accelerate widens what a mixed-precision model returns
        loss = outputs["loss"]
        del outputs, fp32_logits
        loss.backward()


def _forward_with_fused_loss(
    log: AllocationLog, model: nn.Module, kind: str, inputs: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Run the model with a fused loss in place of its head."""
    head = model.get_output_embeddings()
    losses = []

    def loss_in_place_of_logits(_original: Callable[..., torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
        losses.append(fused_loss(log, kind, hidden, head.weight))
        return hidden[..., :1].detach()  # a placeholder for the logits, which allocates nothing

    with around(head, "forward", loss_in_place_of_logits):
        model(**inputs, use_cache=False)
    return {"loss": losses.pop()}


@dataclass
class _OutputForm:
    """What the latest traced layer returned after its hidden state, for skipped layers to return too."""

    extras: tuple[Any, ...] | None = None  # None if it returned no tuple


class _LayerWrapper(nn.Module):
    """Takes a layer's place in the stack. It has the layer's attributes, and hides it from `model.modules()`."""

    def __init__(self, layer: nn.Module, output_form: _OutputForm) -> None:
        super().__init__()
        self.__dict__.update(layer=layer, output_form=output_form)  # setattr would register the layer as a child

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["layer"], name)


class _SkippedLayer(_LayerWrapper):
    """Takes the place of a layer that is not traced."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Return the hidden state unchanged, in the form that a real layer returns it."""
        hidden = hidden_state((args, kwargs))
        if self.output_form.extras is None:
            return hidden
        return (hidden, *self.output_form.extras)


class _TracedLayer(_LayerWrapper):
    """Runs a layer, and tells the log where its forward and backward segments begin."""

    def __init__(
        self, layer: nn.Module, output_form: _OutputForm, log: AllocationLog, role: Role, is_last: bool
    ) -> None:
        super().__init__(layer, output_form)
        self.__dict__.update(log=log, role=role, is_last=is_last)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the layer. Hooks on its input and output mark the segments of the backward pass."""
        hidden_in = hidden_state((args, kwargs))
        is_first_traced = self.log.segment == BEFORE
        if is_first_traced and hidden_in is not None and hidden_in.grad_fn is not None:
            hidden_in.register_hook(partial(self._begin_segment, AFTER))
        self._begin_segment(("forward", self.role))
        output = self.layer(*args, **kwargs)
        self.output_form.extras = output[1:] if isinstance(output, tuple) else None
        hidden_out = hidden_state(output)
        if hidden_out is not None and hidden_out.requires_grad:
            hidden_out.register_hook(partial(self._begin_segment, ("backward", self.role)))
        if self.is_last:
            # Of all the layers of this role, only this one's output reaches the head.
            self.log.forget_segment_of(hidden_out)
            self._begin_segment(HEAD)
        return output

    def _begin_segment(self, segment: Hashable, _gradient: torch.Tensor | None = None) -> None:
        self.log.segment = segment
