"""Weights that are held in another dtype than they were loaded in, while the model computes and saves as before.

A *narrowed* weight is a frozen fp32 one in 16 bits. A *master* is a trainable 16-bit one in fp32.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ..models import narrowed_weight
from ..models.adapters import merging_layers
from ..models.patching import around, replaced
from ..models.torch_internals import Change, Hook, around_call, own_parameters
from ..models.tree import join, parameters_by_name, plain_name, pretrained_models, token_embedding, unwrapped
from .narrowing import is_expert_bank, is_lossless, is_plain_linear
from .storage_plan import StoragePlan

State = dict[str, torch.Tensor]


class RecastWeights:
    """The recast weights of one model, and the hooks that hide the change."""

    def __init__(self, loaded_dtypes: Mapping[torch.Tensor, torch.dtype] | None = None) -> None:
        """`loaded_dtypes` are those of any weights that have been recast already."""
        self.is_sharded = False  # an engine has taken the weights over for good
        self.model_dtypes: dict[nn.Module, torch.dtype] = {}  # what each model's `dtype` said before
        self._loaded_dtypes = dict(loaded_dtypes or {})  # of the weights that are recast now
        self._saved_dtypes: dict[str, torch.dtype] = {}  # of the masters, by each name that a save may give them
        self._untouched: tuple[torch.Tensor, torch.dtype] | None = None  # any other weight, and its dtype
        self._swapped_out: dict[nn.Module, State] = {}  # narrowed weights, while their module has fp32 copies
        self._changes: list[Change] = []

    def loaded_dtype(self, weight: torch.Tensor) -> torch.dtype:
        return self._loaded_dtypes.get(weight, weight.dtype)

    def was_cast_by_user(self) -> bool:
        """Whether the whole model has been cast since, as by model.float(). Then the loaded dtypes no longer count."""
        if self._untouched is None:
            return False
        weight, dtype = self._untouched
        return weight.dtype != dtype

    def cast_as_planned(self, model: nn.Module, plan: StoragePlan) -> None:
        """Give each weight the plan's dtype, or else the one that it was loaded in, and take out all hooks."""
        self.refuse_if_edited()
        weights = parameters_by_name(model)
        planned = {weights[name]: dtype for name, dtype in plan.dtypes.items()}
        self._cast(self._loaded_dtypes | planned)
        self.remove_hooks()

    def install_hooks(self, model: nn.Module, plan: StoragePlan, will_be_sharded: bool) -> None:
        """Make the model compute and save as it did before `cast_as_planned`."""
        weights, aliases = parameters_by_name(model), parameters_by_name(model, aliases=True)
        masters = {weights[name]: dtype for name, dtype in plan.masters.items()}
        self._saved_dtypes = {name: masters[weight] for name, weight in aliases.items() if weight in masters}
        if not (self._loaded_dtypes or masters):
            return

        model = unwrapped(model)
        on_host = plan.stream.names.union(plan.stream.trained_names)
        on_device = [weights[name] for name in (*plan.masters, *weights) if name not in on_host]
        for path, part in ({"": model} | pretrained_models(model)).items():
            first_weight = next(weight for weight in part.parameters() if weight.is_floating_point())
            self.model_dtypes[part] = self.loaded_dtype(first_weight)
            if hasattr(part, "save_pretrained"):
                self._wrap(part, "save_pretrained", partial(self._save_as_loaded, part, path))
            if plan.autocast:
                self._wrap(part, "forward", partial(_under_autocast, on_device[0], plan.autocast))

        if will_be_sharded:
            # The engine computes in 16 bits however the weights are held.
            self.is_sharded, self._loaded_dtypes = True, {}
            return
        self._untouched = None
        for weight in weights.values():
            if weight.is_floating_point() and weight not in self._loaded_dtypes:
                self._untouched = weight, weight.dtype
                break
        self.keep_exact(model, self._narrowed())
        self.accept_writes()
        self.autocast_experts(model, masters)
        for module, method, written in _methods_that_write(model):
            self._wrap(module, method, partial(self._widen_before, written))

    def remove_hooks(self) -> None:
        """Take all that is ours out of the model. The weights keep their dtypes."""
        self.model_dtypes = {}
        while self._changes:
            self._changes.pop().remove()

    def restore_dtypes(self, room: float, keep_masters: bool) -> bool:
        """Return to the loaded dtypes, if that takes no more than `room` bytes. False if some stay narrow."""
        narrow_dtypes = {weight: weight.dtype for weight in self._narrowed()}
        growth = sum(weight.nbytes for weight in narrow_dtypes)  # each doubles
        if narrow_dtypes and growth > room:
            return False
        wanted = dict.fromkeys(narrow_dtypes, torch.float32) if keep_masters else dict(self._loaded_dtypes)
        try:
            self._cast(wanted)
        except torch.OutOfMemoryError:
            self._cast(narrow_dtypes)
            return False
        if not (self.is_sharded or self._loaded_dtypes):
            self.remove_hooks()
        return True

    def refuse_if_edited(self) -> None:
        """Raise if a write to a narrowed weight has been rounded."""
        narrowed_weight.refuse_if_edited(self._loaded_dtypes)

    def accept_writes(self) -> None:
        """Guard the narrowed weights, and take the writes that they have had so far for exact."""
        for weight in self._narrowed():
            narrowed_weight.guard(weight)

    def stop_guarding(self) -> None:
        for weight in self._loaded_dtypes:
            narrowed_weight.stop_guarding(weight)

    def widen_thawed(self) -> None:
        """Return to fp32 the narrowed weights that now take a gradient."""
        self._widen(weight for weight in self._narrowed() if weight.requires_grad)

    def saving_masters(self) -> AbstractContextManager[None]:
        """A context in which a save keeps the masters in fp32, as a checkpoint must for an exact resume."""
        return replaced(self, "_saved_dtypes", {})

    def keep_exact(self, model: nn.Module, narrowed: Iterable[torch.Tensor]) -> None:
        """Hook the modules that own these 16-bit weights, so that they compute what they did with the fp32 ones."""
        weights = set(narrowed)
        self._loaded_dtypes |= dict.fromkeys(weights, torch.float32)
        for module in model.modules():
            if not weights.isdisjoint(module.parameters(recurse=False)):
                handles = [
                    module.register_forward_hook(self._after_call, prepend=True, always_call=True),
                    module.register_forward_pre_hook(self._before_call),
                    module.register_load_state_dict_pre_hook(self._before_load),
                    module.register_load_state_dict_post_hook(self._after_load),
                ]
                self._changes += [Hook(module, handle) for handle in handles]

    def autocast_experts(self, model: nn.Module, masters: Iterable[torch.Tensor]) -> None:
        """Make fused experts with fp32 masters multiply in 16 bits. Autocast does not know their grouped product."""
        wanted = set(masters)
        for module in model.modules():
            own = module.named_parameters(recurse=False)
            names = [name for name, weight in own if weight in wanted and is_expert_bank(module, weight)]
            if names:
                self._changes.append(around_call(module, partial(_with_weights_autocast, module, names)))

    def _narrowed(self) -> list[torch.Tensor]:
        return [weight for weight, loaded in self._loaded_dtypes.items() if weight.dtype.itemsize < loaded.itemsize]

    def _narrowed_in(self, module: nn.Module) -> State:
        """The module's own narrowed weights, by name."""
        if self.was_cast_by_user():
            return {}
        own = own_parameters(module).items()
        return {name: weight for name, weight in own if weight in self._loaded_dtypes and weight.element_size() == 2}

    def _cast(self, dtypes: dict[torch.Tensor, torch.dtype]) -> None:
        """Give each weight its new dtype in place, and keep track of the one that it was loaded in."""
        # What shrinks goes first, and makes room for what grows.
        for weight, dtype in sorted(dtypes.items(), key=lambda item: item[1].itemsize):
            loaded = self._loaded_dtypes.setdefault(weight, weight.dtype)
            if weight.dtype != dtype:
                weight.data = weight.data.to(dtype)
                weight.grad = None
            if dtype == loaded:
                del self._loaded_dtypes[weight]

    def _widen(self, weights: Iterable[torch.Tensor]) -> None:
        self._cast(dict.fromkeys(weights, torch.float32))

    def _wrap(self, module: nn.Module, method: str, wrapper: Callable[..., Any]) -> None:
        self._changes.append(around(module, method, wrapper))

    def _widen_before(self, written: list[torch.Tensor], write: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Widen the narrowed weights among `written`, then call `write`. In 16 bits its result would be rounded."""
        self._widen(set(self._narrowed()).intersection(written))
        return write(*args, **kwargs)

    def _before_call(self, module: nn.Module, _args: object) -> None:
        """Give the module fp32 copies of its narrowed weights, unless it would compute the same without."""
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in self._narrowed_in(module).values()):
            self.widen_thawed()
        if _is_plain_lookup(module):
            return  # its result is widened afterwards
        if is_plain_linear(module) and torch.is_autocast_enabled(module.weight.device.type):
            return  # autocast would make the very tensor that we hold
        self._swapped_out[module] = self._narrowed_in(module)
        for name, weight in self._swapped_out[module].items():
            own_parameters(module)[name] = weight.float()

    def _after_call(self, module: nn.Module, _args: object, output: torch.Tensor | None) -> torch.Tensor | None:
        """A forward hook: undo `_before_call`'s swap, and cast a narrowed embedding's output to fp32.

        `output` is None if the call failed. Returning None leaves the output as it is.
        """
        own_parameters(module).update(self._swapped_out.pop(module, {}))
        if _is_plain_lookup(module) and output is not None and self._narrowed_in(module):
            return output.float()
        return None

    def _before_load(self, module: nn.Module, state: State, prefix: str, *_: object) -> None:
        """Widen a weight before a value is loaded into it that 16 bits cannot hold."""
        for name, weight in self._narrowed_in(module).items():
            narrowed_weight.stop_guarding(weight)
            if prefix + name in state and not is_lossless(state[prefix + name], weight.dtype):
                self._widen([weight])

    def _after_load(self, module: nn.Module, _incompatible_keys: object) -> None:
        for weight in self._narrowed_in(module).values():
            narrowed_weight.guard(weight)

    def _save_as_loaded(
        self, model: PreTrainedModel, path: str, save: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Wraps save_pretrained of the model at `path`, so that the save has the dtype that it was loaded in."""
        if self.was_cast_by_user() or model not in self.model_dtypes:
            return save(*args, **kwargs)
        self.refuse_if_edited()
        if self._saved_dtypes:
            state = kwargs.get("state_dict")
            kwargs["state_dict"] = self._with_masters_rounded(model.state_dict() if state is None else state, path)

        # transformers 4 puts its first weight's dtype in the config, and loading would round all others to it.
        def save_config(original: Callable[..., None], *config_args: Any, **config_kwargs: Any) -> None:
            patch.remove()  # or it would be saved as one of the config's settings
            model.config.dtype = self.model_dtypes[model]
            original(*config_args, **config_kwargs)

        patch = around(model.config, "save_pretrained", save_config)
        with patch:
            return save(*args, **kwargs)

    def _with_masters_rounded(self, state: State, path: str) -> State:
        """A copy of a state dict in which each master is on the host, in the dtype that it was loaded in."""
        rounded = dict(state)
        by_address: dict[int, torch.Tensor] = {}  # so that tied weights stay one tensor
        for key, tensor in state.items():
            if dtype := self._saved_dtypes.get(join(path, plain_name(key))):
                if tensor.data_ptr() not in by_address:
                    by_address[tensor.data_ptr()] = tensor.to("cpu", dtype)
                rounded[key] = by_address[tensor.data_ptr()]
        return rounded


def _methods_that_write(model: nn.Module) -> Iterator[tuple[nn.Module, str, list[torch.Tensor]]]:
    """Yield each method that writes to weights or makes new ones like them: its owner, its name and those weights."""
    for layer in merging_layers(model):
        yield layer, "merge", list(layer.parameters())
    for part in pretrained_models(model).values():
        weights = []
        for table in (token_embedding(part), part.get_output_embeddings()):
            if table is not None:
                weights += table.parameters()
        yield part, "resize_token_embeddings", weights


def _under_autocast(
    weight: torch.Tensor, dtype: torch.dtype, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Wraps a model's forward in autocast, for whichever device the weight is on."""
    with torch.autocast(weight.device.type, dtype):
        return forward(*args, **kwargs)


def _with_weights_autocast(
    module: nn.Module, names: list[str], call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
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


def _is_plain_lookup(module: nn.Module) -> bool:
    return type(module).forward is nn.Embedding.forward
