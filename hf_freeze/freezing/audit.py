"""Proof on the first step: gradients reach what trains, none reach what is frozen, and where backward stopped."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..engines import ranks
from ..engines.base import Engine, ModelParts
from ..engines.tensors import full_numel
from ..findings import Finding
from ..models.tree import hidden_state, is_within, modules_by_path, parameters_by_name, tensors_in
from ..text import cause, count, some, spans
from .backward import leaves_behind
from .experts import ExpertBlock
from .report import CROSSING_COST
from .selection import Selection


def audit_engine(
    engine: Engine, wrapped: nn.Module, optimizer: Any, parts: ModelParts, selection: Selection
) -> list[Finding]:
    """What the built engine really keeps state for."""
    try:
        held = {id(weight) for weight in engine.optimized(wrapped, optimizer)}
        weights = parameters_by_name(parts.model)
        inside = {name for name, weight in weights.items() if id(weight) in held}
        if not inside:
            raise LookupError("none of its tensors is a parameter of the model")
        findings = engine.inspect(wrapped, parts) if selection.frozen else []
    except Exception as error:
        message = f"The audit of {engine.name} could not run ({cause(error)}), so the saving is not confirmed."
        fix = "Please report it with the output of hf-freeze --version."
        return [Finding("audit-skipped", "warning", message, fix)]
    frozen = [name for name in selection.requested if name in inside]
    if frozen:
        message = (
            f"{engine.name} keeps gradients and optimizer state for {len(frozen)} frozen tensors ({some(frozen)}), so "
            "they save no memory and weight decay may change them. It was built before the freeze, or they were thawed."
        )
        fix = "Build the optimizer from parameters with requires_grad only, and let Trainer wrap the model."
        return [Finding("frozen-in-engine", "error", message, fix), *findings]
    left_out = [name for name in selection.trainable if name not in inside and name in weights]
    # FSDP1 shows each rank only its piece of a weight, so sizes come from the selection.
    n_held = selection.trainable_parameters - sum(full_numel(weights[name]) for name in left_out)
    message = f"{engine.name} {engine.verb} {count(n_held)} of {count(selection.total_parameters)} parameters"
    findings.insert(0, Finding("engine", "note", message))
    if left_out:
        message = f"{len(left_out)} trainable tensors ({some(left_out)}) are not in the optimizer, and will not learn."
        findings.append(Finding("not-optimized", "warning", message, "Add them to it, or freeze them with also."))
    return findings


@dataclass
class _Seen:
    """Only ever set, never read, inside a hook: torch.compile then has nothing to recompile for."""

    ran: bool = False
    in_graph: bool = False
    reached: bool = False

    def on_forward(self, _module: nn.Module, _args: Any, output: Any) -> None:
        self.ran = True
        hidden = hidden_state(output)
        if hidden is not None and hidden.requires_grad:
            self.in_graph = True
            if not torch.compiler.is_compiling():
                hidden.register_hook(self.on_gradient)

    def on_gradient(self, gradient: torch.Tensor | None) -> None:
        self.reached = self.reached or gradient is not None


class GradientAudit:
    def __init__(self, model: nn.Module, selection: Selection, experts: list[ExpertBlock]) -> None:
        self.selection, self.experts = selection, experts
        self.weights = parameters_by_name(model)
        modules = modules_by_path(model)
        self.layers = [_Seen() for _ in selection.stack.layers]
        self.handles = [
            modules[path].register_forward_hook(seen.on_forward)
            for seen, paths in zip(self.layers, selection.stack.layers, strict=True)
            for path in paths
        ]
        self.behind_first_layer: list[int] = []
        self.handles.append(modules[selection.stack.layers[0][0]].register_forward_pre_hook(self._look_behind))
        # ZeRO takes a gradient away before it can be seen on the weight; FSDP computes it on a stand-in. So both.
        self.hooked = {name: _Seen() for name, weight in self.weights.items() if weight.requires_grad}
        self.handles += [self.weights[name].register_hook(seen.on_gradient) for name, seen in self.hooked.items()]

    def _look_behind(self, _layer: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling() and self.selection.n and not self.behind_first_layer:
            self.behind_first_layer = [id(leaf) for tensor in tensors_in(args) for leaf in leaves_behind(tensor)]

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()

    def conclude(self, thawed_on_purpose: set[str]) -> list[Finding]:
        """All ranks call it, after backward and before the gradients are cleared."""
        self.remove()
        here = {name for name, seen in self.hooked.items() if seen.reached}
        here |= {name for name, weight in self.weights.items() if weight.grad is not None}
        by_rank = ranks.gather((here, self.layers))
        reached: set[str] = set().union(*(names for names, _ in by_rank))
        layers = [
            _Seen(*(any(getattr(seen, flag) for seen in copies) for flag in ("ran", "in_graph", "reached")))
            for copies in zip(*(seen for _, seen in by_rank), strict=True)
        ]
        problems = self._leaks(reached - thawed_on_purpose) + self._starved(reached, layers)
        return problems or [self._stopping_point(reached, layers)]

    def _leaks(self, reached: set[str]) -> list[Finding]:
        leaks = [name for name in self.selection.requested if name in reached]
        message = f"Gradients reached {len(leaks)} frozen tensors ({some(leaks)}): something has thawed them."
        fix = "Remove the code that sets requires_grad, or name those modules in keep."
        return [Finding("frozen-gradient", "error", message, fix)] if leaks else []

    def _starved(self, reached: set[str], layers: list[_Seen]) -> list[Finding]:
        routed = tuple(f"{block.experts_path}." for block in self.experts)
        certain = [name for name in self.selection.trainable if name in self.hooked and not name.startswith(routed)]
        fed, starved = [], []
        for index, paths in enumerate(self.selection.stack.layers):
            names = {name for name in certain if any(is_within(name, path) for path in paths)}
            if names & reached:
                fed.append(index)
            elif names and layers[index].ran:
                starved.append(index)
        # A layer that backward passed has idle weights, such as cross-attention with no image. One after the last
        # that learns may lie beyond the loss. Anything else means that the graph is cut.
        cut = [index for index in starved if not layers[index].reached and (not fed or index < fed[-1])]
        if cut:
            message = (
                f"No gradient reached trainable layers {spans(cut)}, so they would never learn. The usual causes are a "
                "reentrant checkpoint() in the model's own code, torch.no_grad(), or a detach() before the loss."
            )
            return [Finding("no-gradient", "error", message, "Pass use_reentrant=False there, or remove the cut.")]
        message = f"Trainable layers {spans(starved)} got no gradient on the first step; the loss did not use them."
        return [Finding("no-gradient", "warning", message, "Freeze them with also, if so meant.")] if starved else []

    def _stopping_point(self, reached: set[str], layers: list[_Seen]) -> Finding:
        n = self.selection.n
        crossed = [index for index, seen in enumerate(layers) if seen.in_graph or seen.reached]
        proved = f"first step: gradients reached {len(reached)} trainable tensors and no frozen one"
        if not crossed or crossed[0] >= n:
            where = f"at layer {crossed[0]}" if crossed else "after the last layer"
            return Finding("backward", "note", f"{proved}; backward stopped {where}")
        through = f"backward crosses layers {spans(index for index in crossed if index < n)}"
        if self.selection.trainable_upstream:
            return Finding("backward", "note", f"{proved}; {through}")
        names = {id(weight): name for name, weight in self.weights.items()}
        causes = [names[key] for key in self.behind_first_layer if key in names]
        target = some(causes) or "a tensor before them that asks for a gradient"
        return Finding("backward", "note", f"{proved}; {through}, on its way to {target}. {CROSSING_COST}")
