"""Check a freeze in the running job: what the engine optimizes, and which weights get gradients on the first step."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..engines import ranks
from ..engines.base import Engine, ModelParts
from ..engines.tensors import full_numel
from ..findings import Finding
from ..models.autograd_graph import leaves_behind
from ..models.tree import hidden_state, modules_by_path, parameters_by_name, tensors_in
from ..text import cause, count, some, spans
from .experts import ExpertBlock
from .report import CROSSING_COST
from .selection import Selection


def audit_engine(
    engine: Engine, wrapped: nn.Module, optimizer: torch.optim.Optimizer, parts: ModelParts, selection: Selection
) -> list[Finding]:
    """Check that the built engine keeps optimizer state for all trainable weights, and for no frozen one."""
    try:
        optimized_ids = {id(weight) for weight in engine.optimized(wrapped, optimizer)}
        weights = parameters_by_name(parts.model)
        optimized = {name for name, weight in weights.items() if id(weight) in optimized_ids}
        if not optimized:
            raise LookupError("none of its tensors is a parameter of the model")
        engine_findings = engine.inspect(wrapped, parts) if selection.frozen else []
    except Exception as error:
        message = f"The audit of {engine.name} could not run ({cause(error)}), so the saving is not confirmed."
        fix = "Please report it with the output of hf-freeze --version."
        return [Finding("audit-skipped", "note", message, fix)]

    frozen = [name for name in selection.requested if name in optimized]
    if frozen:
        message = (
            f"{engine.name} keeps gradients and optimizer state for {len(frozen)} frozen tensors ({some(frozen)}), so "
            "they save no memory and weight decay may change them. It was built before the freeze, or they were thawed."
        )
        fix = "Build the optimizer from parameters with requires_grad only, and let Trainer wrap the model."
        return [Finding("frozen-in-engine", "error", message, fix), *engine_findings]

    left_out = [name for name in selection.trainable if name in weights and name not in optimized]
    # FSDP1 shows each rank only its piece of a weight, so sizes come from the selection.
    n_optimized = selection.trainable_parameters - sum(full_numel(weights[name]) for name in left_out)
    message = f"{engine.name} {engine.verb} {count(n_optimized)} of {count(selection.total_parameters)} parameters"
    findings = [Finding("engine", "note", message), *engine_findings]
    if left_out:
        message = f"{len(left_out)} trainable tensors ({some(left_out)}) are not in the optimizer, and will not learn."
        findings.append(Finding("not-optimized", "warning", message, "Add them to it, or freeze them with also."))
    return findings


@dataclass
class _Activity:
    """What the hooks on one layer or weight saw during the first step.

    A forward hook only sets these flags and never reads them, so torch.compile has nothing to recompile for.
    """

    ran: bool = False
    output_requires_grad: bool = False
    got_gradient: bool = False

    def on_forward(self, _module: nn.Module, _args: object, output: object) -> None:
        """Forward hook: note that the layer ran, and watch for the gradient of its output."""
        self.ran = True
        hidden = hidden_state(output)
        if hidden is not None and hidden.requires_grad:
            self.output_requires_grad = True
            if not torch.compiler.is_compiling():
                hidden.register_hook(self.on_gradient)

    def on_gradient(self, gradient: torch.Tensor | None) -> None:
        """Tensor hook: note that a gradient arrived."""
        if gradient is not None:
            self.got_gradient = True

    def include(self, other: "_Activity") -> None:
        """Add what another rank saw."""
        self.ran |= other.ran
        self.output_requires_grad |= other.output_requires_grad
        self.got_gradient |= other.got_gradient


class GradientAudit:
    """Watches the first step, to check that gradients reach the trainable layers and no frozen weight."""

    def __init__(self, model: nn.Module, selection: Selection, experts: list[ExpertBlock]) -> None:
        self.selection = selection
        self.experts = experts
        self.weights = parameters_by_name(model)
        self.handles: list[RemovableHandle] = []
        modules = modules_by_path(model)

        self.layer_activity: list[_Activity] = []
        for paths in selection.stack.layers:
            activity = _Activity()
            self.layer_activity.append(activity)
            for path in paths:
                self.handles.append(modules[path].register_forward_hook(activity.on_forward))

        self.input_leaf_ids: list[int] = []  # of the autograd leaves that the first layer's input depends on
        first_layer = modules[selection.stack.layers[0][0]]
        self.handles.append(first_layer.register_forward_pre_hook(self._record_input_leaves))

        self.weight_activity: dict[str, _Activity] = {}
        for name, weight in self.weights.items():
            if weight.requires_grad:
                activity = _Activity()
                self.weight_activity[name] = activity
                self.handles.append(weight.register_hook(activity.on_gradient))

    def _record_input_leaves(self, _layer: nn.Module, args: tuple[object, ...]) -> None:
        """Forward pre-hook on the first layer: note what would draw backward through the frozen layers."""
        if torch.compiler.is_compiling() or not self.selection.n or self.input_leaf_ids:
            return
        for tensor in tensors_in(args):
            self.input_leaf_ids += [id(leaf) for leaf in leaves_behind(tensor)]

    def remove(self) -> None:
        """Remove the audit's hooks."""
        for handle in self.handles:
            handle.remove()

    def finish(self, thawed_on_purpose: set[str]) -> list[Finding]:
        """Remove the hooks, and return the problems found or else a note on where backward stopped.

        All ranks call it, after backward and before the gradients are cleared.
        """
        self.remove()
        with_gradient, layers = self._gather_from_ranks()
        problems = self._check_frozen_weights(with_gradient - thawed_on_purpose)
        problems += self._check_trainable_layers(with_gradient, layers)
        if problems:
            return problems
        return [self._stopping_point(with_gradient, layers)]

    def _gather_from_ranks(self) -> tuple[set[str], list[_Activity]]:
        """Return the names of the weights that got a gradient on any rank, and each layer's activity on any rank."""
        # Both the hooks and .grad are needed. ZeRO takes a gradient away before it can be seen on the weight, and
        # FSDP computes it on a stand-in, so that the weight's hook does not run.
        local_names = {name for name, activity in self.weight_activity.items() if activity.got_gradient}
        local_names |= {name for name, weight in self.weights.items() if weight.grad is not None}

        with_gradient: set[str] = set()
        layers = [_Activity() for _ in self.layer_activity]
        for rank_names, rank_layers in ranks.gather((local_names, self.layer_activity)):
            with_gradient |= rank_names
            for layer, rank_layer in zip(layers, rank_layers, strict=True):
                layer.include(rank_layer)
        return with_gradient, layers

    def _check_frozen_weights(self, with_gradient: set[str]) -> list[Finding]:
        """Return an error if a weight that the request froze got a gradient."""
        thawed = [name for name in self.selection.requested if name in with_gradient]
        if not thawed:
            return []
        message = f"Gradients reached {len(thawed)} frozen tensors ({some(thawed)}): something has thawed them."
        fix = "Remove the code that sets requires_grad, or name those modules in keep."
        return [Finding("frozen-gradient", "error", message, fix)]

    def _check_trainable_layers(self, with_gradient: set[str], layers: list[_Activity]) -> list[Finding]:
        """Report the trainable layers that ran and got no gradient: an error if the graph is cut, else a warning."""
        expected = self._weights_expecting_gradient()
        learning = []
        idle = []
        for index in self.selection.trainable_layers:
            names = {name for name in expected if self.selection.stack.is_in_layer(name, index)}
            if names & with_gradient:
                learning.append(index)
            elif names and layers[index].ran:
                idle.append(index)
        if not idle:
            return []

        cut_off = []
        for index in idle:
            if layers[index].got_gradient:
                continue  # backward passed it, and its weights were unused, as cross-attention is with no image
            if learning and index > learning[-1]:
                continue  # the loss may be taken from an earlier layer
            cut_off.append(index)
        if cut_off:
            message = (
                f"No gradient reached trainable layers {spans(cut_off)}, so they would never learn. The usual causes "
                "are a reentrant checkpoint() in the model's own code, torch.no_grad(), or a detach() before the loss."
            )
            return [Finding("no-gradient", "error", message, "Pass use_reentrant=False there, or remove the cut.")]
        message = f"Trainable layers {spans(idle)} got no gradient on the first step; the loss did not use them."
        return [Finding("no-gradient", "warning", message, "Freeze them with also, if so meant.")]

    def _weights_expecting_gradient(self) -> list[str]:
        """Return the trainable weights except those of experts, which get no gradient unless a token chooses them."""
        expert_prefixes = tuple(f"{block.experts_path}." for block in self.experts)
        watched = [name for name in self.selection.trainable if name in self.weight_activity]
        return [name for name in watched if not name.startswith(expert_prefixes)]

    def _stopping_point(self, with_gradient: set[str], layers: list[_Activity]) -> Finding:
        """Return a note that says where backward stopped, or why it crosses frozen layers."""
        summary = f"first step: gradients reached {len(with_gradient)} trainable tensors and no frozen one"
        crossed = [index for index, layer in enumerate(layers) if layer.output_requires_grad or layer.got_gradient]
        if not crossed:
            return Finding("backward", "note", f"{summary}; backward stopped after the last layer")
        crossed_frozen = [index for index in crossed if index < self.selection.n]
        if not crossed_frozen:
            return Finding("backward", "note", f"{summary}; backward stopped at layer {crossed[0]}")

        message = f"{summary}; backward crosses layers {spans(crossed_frozen)}"
        if self.selection.trainable_upstream:
            return Finding("backward", "note", message)  # the report at the start has given the reason
        names_by_id = {id(weight): name for name, weight in self.weights.items()}
        causes = [names_by_id[leaf_id] for leaf_id in self.input_leaf_ids if leaf_id in names_by_id]
        destination = some(causes) or "a tensor before them that asks for a gradient"
        return Finding("backward", "note", f"{message}, on its way to {destination}. {CROSSING_COST}")
