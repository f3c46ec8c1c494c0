"""Weights that are held in another dtype than they were loaded in, while the model computes and saves as before."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers.modeling_utils import ModuleUtilsMixin, PreTrainedModel

from ..models.adapters import merging_layers
from ..models.patching import Wrapping, around, replaced
from ..models.torch_internals import around_call, own_parameters
from ..models.tree import join, parameters_by_name, plain_name, pretrained_models, token_embedding, unwrapped
from .narrowing import autocasts, is_expert_bank, is_lossless
from .streamed_model import stream

if TYPE_CHECKING:
    from .storage_plan import StoragePlan

_LOADED_AS = "_hf_freeze_held_weights"


class HeldWeights:
    """It lives on the model while any weight is recast, so a copy of the model, or its next Trainer, has it too."""

    def __init__(self) -> None:
        self._loaded: dict[torch.Tensor, torch.dtype] = {}  # the recast weights, each with its dtype before
        self._witness: tuple[torch.Tensor, torch.dtype] | None = None  # shows whether the user has cast the model
        self._hooks: dict[nn.Module, list[RemovableHandle]] = {}
        self._wrappings: list[Wrapping] = []
        self._marked: list[nn.Module] = []  # the modules that have the attribute _LOADED_AS
        self._on_loan: dict[nn.Module, dict[str, torch.Tensor]] = {}
        self._rounded: dict[str, torch.dtype] = {}  # masters, by the names that a save gives them
        self._is_sharded = False

    @classmethod
    def of(cls, model: nn.Module) -> "HeldWeights":
        held = next((vars(module)[_LOADED_AS][0] for module in model.modules() if _LOADED_AS in vars(module)), cls())
        if held._was_cast():
            held.detach()
            return cls()
        return held

    def loaded_dtype(self, weight: torch.Tensor) -> torch.dtype:
        return self._loaded.get(weight, weight.dtype)

    @property
    def narrowed(self) -> list[torch.Tensor]:
        return [weight for weight, loaded in self._loaded.items() if weight.dtype.itemsize < loaded.itemsize]

    def apply(
        self, model: nn.Module, plan: "StoragePlan", will_be_sharded: bool = False, device: torch.device | None = None
    ) -> None:
        """Hold the weights as the plan says, and all others as they were loaded. Only a `device` moves them."""
        if self._is_sharded:
            return
        weights, model = parameters_by_name(model), unwrapped(model)
        self._recast(self._loaded | {weights[name]: dtype for name, dtype in plan.dtypes.items()})
        self.detach()
        if device is not None:
            stream(model, plan.stream, device)
        masters = {weights[name]: dtype for name, dtype in plan.masters.items()}
        aliases = parameters_by_name(model, aliases=True)
        self._rounded = {name: masters[weight] for name, weight in aliases.items() if weight in masters}
        if not (self._loaded or masters):
            return
        for path, part in ({"": model} | pretrained_models(model)).items():
            dtype = next(self.loaded_dtype(weight) for weight in part.parameters() if weight.is_floating_point())
            vars(part)[_LOADED_AS] = (self, dtype)
            self._marked.append(part)
            if hasattr(part, "save_pretrained"):
                self._wrap(part, "save_pretrained", partial(self._save, part, path, dtype))
            if plan.autocast:
                self._wrap(part, "forward", partial(_autocast, next(iter(masters)), plan.autocast))
        PreTrainedModel.dtype = property(_dtype_as_loaded)
        if will_be_sharded:
            # The engine takes the weights over for good, and computes in 16 bits however they are held.
            self._is_sharded, self._loaded = True, {}
        else:
            others = (w for w in weights.values() if w.is_floating_point() and w not in self._loaded)
            self._witness = next(((weight, weight.dtype) for weight in others), None)
            self.keep_exact(model, self.narrowed)
            self.autocast_experts(model, masters)
            for module, method, written in _writers(model):
                self._wrap(module, method, partial(self._widening, written))

    def release(self, room: float, keep_masters: bool) -> bool:
        """Return to the loaded dtypes, if that takes no more than `room` bytes. False if some stay narrow."""
        narrowed = {weight: weight.dtype for weight in self.narrowed}
        if narrowed and sum(weight.nbytes for weight in narrowed) > room:
            return False
        try:
            self._recast(dict.fromkeys(narrowed, torch.float32) if keep_masters else dict(self._loaded))
        except torch.OutOfMemoryError:
            self._recast(narrowed)
            return False
        if not (self._is_sharded or self._loaded):
            self.detach()
        return True

    def saving_masters(self) -> AbstractContextManager[None]:
        """Around a checkpoint, which a run must resume from exactly."""
        return replaced(self, "_rounded", {})

    def widen_trainable(self) -> None:
        self._recast({weight: torch.float32 for weight in self.narrowed if weight.requires_grad})

    def _widening(self, weights: list[torch.Tensor], write: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._recast(dict.fromkeys(set(self.narrowed).intersection(weights), torch.float32))
        return write(*args, **kwargs)

    def _recast(self, dtypes: dict[torch.Tensor, torch.dtype]) -> None:
        # What shrinks goes first, and makes room for what grows.
        for weight, dtype in sorted(dtypes.items(), key=lambda item: item[1].itemsize):
            loaded = self._loaded.setdefault(weight, weight.dtype)
            if weight.dtype != dtype:
                weight.data, weight.grad = weight.data.to(dtype), None
            if dtype == loaded:
                del self._loaded[weight]

    def _was_cast(self) -> bool:
        return self._witness is not None and self._witness[0].dtype != self._witness[1]

    def _wrap(self, module: nn.Module, method: str, wrapper: Callable[..., Any]) -> None:
        self._wrappings.append(around(module, method, wrapper))

    def detach(self) -> None:
        """Take all that is ours out of the model."""
        while self._hooks:
            for hook in self._hooks.popitem()[1]:
                hook.remove()
        while self._wrappings:
            self._wrappings.pop().remove()
        while self._marked:
            vars(self._marked.pop()).pop(_LOADED_AS, None)

    def keep_exact(self, model: nn.Module, narrowed: Iterable[torch.Tensor]) -> None:
        """Make the users of these weights compute what they did with the fp32 ones."""
        weights = set(narrowed)
        self._loaded |= dict.fromkeys(weights, torch.float32)
        for module in (module for module in model.modules() if weights.intersection(module.parameters(recurse=False))):
            after = module.register_forward_hook(self._after_call, prepend=True, always_call=True)
            before = module.register_forward_pre_hook(self._before_call)
            self._hooks[module] = [before, after, module.register_load_state_dict_pre_hook(self._before_load)]

    def autocast_experts(self, model: nn.Module, masters: Iterable[torch.Tensor]) -> None:
        """Make fused experts with fp32 masters multiply in 16 bits. Autocast does not know their grouped product."""
        wanted = set(masters)
        for module in model.modules():
            own = module.named_parameters(recurse=False)
            if names := [name for name, weight in own if weight in wanted and is_expert_bank(module, weight)]:
                self._wrappings.append(around_call(module, partial(_with_weights_autocast, module, names)))

    def _narrow_in(self, module: nn.Module) -> dict[str, torch.Tensor]:
        own = () if self._was_cast() else own_parameters(module).items()
        return {name: weight for name, weight in own if weight in self._loaded and weight.element_size() == 2}

    def _before_call(self, module: nn.Module, _args: Any) -> None:
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in self._narrow_in(module).values()):
            self.widen_trainable()  # it was thawed
        # Autocast would make the very tensor that we hold, and a lookup is widened after. Other code is lent a copy.
        if not _looks_up(module) and not (autocasts(module) and torch.is_autocast_enabled(module.weight.device.type)):
            self._on_loan[module] = self._narrow_in(module)
            own_parameters(module).update({name: weight.float() for name, weight in self._on_loan[module].items()})

    def _after_call(self, module: nn.Module, _args: Any, output: Any) -> Any:
        own_parameters(module).update(self._on_loan.pop(module, {}))
        return output.float() if _looks_up(module) and output is not None and self._narrow_in(module) else None

    def _before_load(self, module: nn.Module, state: dict[str, torch.Tensor], prefix: str, *_: Any) -> None:
        for name, weight in self._narrow_in(module).items():
            if prefix + name in state and not is_lossless(state[prefix + name], weight.dtype):
                self._recast({weight: torch.float32})

    def _save(self, part: Any, path: str, dtype: torch.dtype, save: Any, *args: Any, **kwargs: Any) -> Any:
        """A save has the dtype that the model was loaded in."""
        if self._was_cast():
            return save(*args, **kwargs)
        if self._rounded:
            state = dict(part.state_dict() if kwargs.get("state_dict") is None else kwargs["state_dict"])
            copies: dict[int, torch.Tensor] = {}  # so that tied weights stay one tensor
            for key, tensor in state.items():
                if narrow := self._rounded.get(join(path, plain_name(key))):
                    state[key] = copies.setdefault(tensor.data_ptr(), tensor.to("cpu", narrow))
            kwargs["state_dict"] = state

        # transformers 4 puts its first weight's dtype in the config, and loading would round all others to it.
        def save_config(*config_args: Any, **config_kwargs: Any) -> None:
            del vars(part.config)["save_pretrained"]
            part.config.dtype = dtype
            part.config.save_pretrained(*config_args, **config_kwargs)

        with replaced(part.config, "save_pretrained", save_config):
            return save(*args, **kwargs)


def _dtype_as_loaded(model: Any) -> torch.dtype:
    """transformers gives its first weight's dtype, and other code goes by that: TRL loads a reference model in it."""
    held, dtype = vars(model).get(_LOADED_AS, (None, None))
    return ModuleUtilsMixin.dtype.fget(model) if held is None or held._was_cast() else dtype


def _writers(model: nn.Module) -> Iterator[tuple[nn.Module, str, list[torch.Tensor]]]:
    """The methods that write to weights or make new ones like them, each with those weights."""
    yield from ((layer, "merge", list(layer.parameters())) for layer in merging_layers(model))
    for part in pretrained_models(model).values():
        tables = filter(None, (token_embedding(part), part.get_output_embeddings()))
        yield part, "resize_token_embeddings", [weight for table in tables for weight in table.parameters()]


def _autocast(weight: torch.Tensor, dtype: torch.dtype, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(weight.device.type, dtype):
        return forward(*args, **kwargs)


def _with_weights_autocast(module: nn.Module, names: list[str], call: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call the module with these weights in the autocast dtype. Their gradients flow back through the cast."""
    table = own_parameters(module)
    masters = {name: table[name] for name in names if name in table}  # a parametrization takes its weight away
    try:
        for name, master in masters.items():
            if torch.is_autocast_enabled(master.device.type):
                table[name] = master.to(torch.get_autocast_dtype(master.device.type))
        return call(*args, **kwargs)
    finally:
        table.update(masters)


def _looks_up(module: nn.Module) -> bool:
    return type(module).forward is nn.Embedding.forward
