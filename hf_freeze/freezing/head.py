"""The output head: untying it from the embeddings, and whether it then loads and serves."""

import inspect
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from ..config.dialect import name_of
from ..engines.tensors import gathered
from ..findings import Finding, FreezeError
from ..models.adapters import has_adapters
from ..models.meta import on_meta
from ..models.tree import pretrained_models, text_config, token_embedding
from ..versions import is_transformers_4

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TIE_SETTING = "tie_word_embeddings"
# By model type, the servers that use the embeddings as the head, or refuse a config that says otherwise.
_ALWAYS_TIED_BY = {
    "cohere": "vLLM",
    "cohere2": "vLLM",
    "gemma": "llama.cpp",
    "gemma2": "vLLM and llama.cpp",
    "gemma3n_text": "vLLM",
    "lfm2": "vLLM",
}


class Head(NamedTuple):
    """An output head, and the transformers model that has it. Both are None if no model has one."""

    owner: "PreTrainedModel"
    module: nn.Module


def find_head(model: nn.Module) -> Head:
    """Return the model's output head, with its owner."""
    for owner in pretrained_models(model).values():
        head = owner.get_output_embeddings()
        if hasattr(head, "weight"):
            return Head(owner, head)
    return Head(None, None)


def _embedding_weight(owner: "PreTrainedModel") -> nn.Parameter | None:
    return getattr(token_embedding(owner), "weight", None)


def is_head_tied(model: nn.Module) -> bool:
    """Whether the output head and the token embedding share one weight."""
    owner, head = find_head(model)
    return head is not None and head.weight is _embedding_weight(owner)


def can_untie_and_serve(model: nn.Module) -> bool:
    """Whether a save with an untied head would load as it was saved, in transformers and in the usual servers."""
    owner = find_head(model).owner
    return servers_that_tie(owner) is None and _obstacle_to_untying(model, owner) is None


def servers_that_tie(model: nn.Module) -> str | None:
    """Name the servers that would drop or refuse an untied head of this kind of model, if any would."""
    return _ALWAYS_TIED_BY.get(getattr(text_config(model), "model_type", ""))


def untie_head(model: nn.Module, dtype: torch.dtype) -> nn.Parameter:
    """Give the head its own copy of the embedding's weight, in this dtype, and return it.

    Under ZeRO-3 all ranks call it.
    """
    owner, head = find_head(model)
    obstacle = _obstacle_to_untying(model, owner)
    if obstacle:
        raise FreezeError(f"untie_head cannot be used here. {obstacle}")
    tied_weight = head.weight
    with gathered(tied_weight):
        head.weight = nn.Parameter(tied_weight.detach().to(dtype, copy=True))
    _untie_in_config(owner)
    return head.weight


def reconcile_untied_head(model: nn.Module) -> list[Finding]:
    """Correct a config that would tie, on loading, a head that the user untied by hand. An error if that is unsafe."""
    owner, head = find_head(model)
    if head is None or has_adapters(model):
        return []
    embedding_weight = _embedding_weight(owner)
    if embedding_weight is None or head.weight is embedding_weight or head.weight.is_meta:
        return []
    config = text_config(owner) if is_transformers_4() else owner.config
    if not getattr(config, _TIE_SETTING, False) or _count_tied_by_setting(owner) == 0:
        return []
    message = (
        f"The head is not tied to the embeddings, but the config has {_TIE_SETTING}, so loading would lose one of them."
    )
    if owner.config.is_encoder_decoder and not is_transformers_4():
        return []  # its config always says tied, and its files decide
    if _obstacle_to_untying(model, owner):
        return [Finding("lost-in-save", "error", message, "Tie them again, with model.tie_weights().")]
    _untie_in_config(owner)
    return [Finding("lost-in-save", "note", f"{message} It is now false.")]


def warn_if_head_not_served(model: nn.Module) -> list[Finding]:
    """Warn if the head trains apart from the embeddings, in a model whose head some inference servers never read."""
    owner, head = find_head(model)
    if head is None or not head.weight.requires_grad or is_head_tied(model):
        return []
    servers = servers_that_tie(owner)
    if servers is None:
        return []
    message = (
        f"The head trains apart from the embeddings, but for {text_config(owner).model_type} models {servers} will "
        "drop such a head, or refuse the model. transformers loads it."
    )
    fix = "To serve it there, leave the head tied. To train it with the embeddings, name it in keep."
    return [Finding("head-not-served", "warning", message, fix)]


def _untie_in_config(owner: "PreTrainedModel") -> None:
    """Set tie_word_embeddings to False in the config of the model and of each part, and clear its list of ties."""
    for module in owner.modules():
        config: Any = getattr(module, "config", None)
        if hasattr(config, _TIE_SETTING):
            setattr(config, _TIE_SETTING, False)
    if hasattr(owner, "all_tied_weights_keys"):
        owner.all_tied_weights_keys.clear()


def _obstacle_to_untying(model: nn.Module, owner: "PreTrainedModel") -> str | None:
    """Say why a model with an untied head would not load as it was saved. None if it would."""
    if has_adapters(model):
        return f"An adapter is saved without the head: name the head, such as lm_head, in {name_of('modules_to_save')}."
    if forward_reads_tie_setting(owner) or _count_tied_by_setting(owner) != 1:
        return (
            f"For {type(owner).__name__}, {_TIE_SETTING} does more than tie the head, so the save would load as "
            "another model. To train the head with the embeddings, name it in keep."
        )
    return None


def forward_reads_tie_setting(owner: "PreTrainedModel") -> bool:
    """Whether the model's logits may depend on tie_word_embeddings itself."""
    return _TIE_SETTING in inspect.unwrap(type(owner).forward).__code__.co_names


def _count_tied_by_setting(owner: "PreTrainedModel") -> int:
    """Return how many more weights the model would load with if tie_word_embeddings were false than if true."""
    return _count_weights_on_reload(owner, tie=False) - _count_weights_on_reload(owner, tie=True)


def _count_weights_on_reload(owner: "PreTrainedModel", tie: bool) -> int:
    """Count the model's distinct weights, by building it on the meta device with tie_word_embeddings set to `tie`."""
    settings = owner.config.to_dict() | {_TIE_SETTING: tie}
    for key, sub_config in list(settings.items()):
        if isinstance(sub_config, dict) and _TIE_SETTING in sub_config:
            settings[key] = sub_config | {_TIE_SETTING: tie}
    with on_meta():
        config = type(owner.config).from_dict(settings)
        reloaded = type(owner)(config)
    reloaded.tie_weights()
    return len(list(reloaded.parameters()))
