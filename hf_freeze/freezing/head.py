"""The output head: untying it from the embeddings, and noticing tokens that it cannot tell apart while it is frozen."""

import inspect
from typing import Any

import torch
from torch import nn

from ..engines.tensors import gathered, is_dtensor
from ..findings import Finding, FreezeError, tell
from ..models.adapters import has_adapters
from ..models.meta import on_meta
from ..models.tree import pretrained_models, text_config, token_embedding
from ..text import some
from ..versions import is_transformers_4

_TIES = "tie_word_embeddings"
# As a share of a typical row's distance from the mean. In SmolLM2, GPT-2, T5 and BERT, rows that pretraining never
# used lie within 0.07 of each other, and those of ordinary text at 0.3 or more from any other.
_TWIN_DISTANCE = 0.1
_COLUMNS, _BATCHES = 64, 16
# By model type, the servers that use the embeddings as the head, or refuse a config that says otherwise.
_ALWAYS_TIED_BY = {
    "cohere": "vLLM",
    "cohere2": "vLLM",
    "gemma": "llama.cpp",
    "gemma2": "vLLM and llama.cpp",
    "gemma3n_text": "vLLM",
    "lfm2": "vLLM",
}


def _head(model: nn.Module) -> tuple[Any, Any]:
    """The transformers model that has a head, and that head."""
    heads = ((part, part.get_output_embeddings()) for part in pretrained_models(model).values())
    return next(((part, head) for part, head in heads if hasattr(head, "weight")), (None, None))


def is_head_tied(model: nn.Module) -> bool:
    owner, head = _head(model)
    return head is not None and head.weight is getattr(token_embedding(owner), "weight", None)


def untie_head(model: nn.Module, optimizer: Any = None) -> None:
    """Under ZeRO-3 all ranks call it. An optimizer that exists already is given the new weight."""
    owner, head = _head(model)
    if reason := _why_not_untied(model, owner):
        raise FreezeError(f"untie_head cannot be used here. {reason}")
    with gathered(tied := head.weight):
        head.weight = nn.Parameter(tied.detach().clone())
    if groups := getattr(optimizer, "param_groups", None):
        group = next((group for group in groups if tied in set(group["params"])), groups[0])
        group["params"].append(head.weight)
        group.get("param_names", []).append("untied_head")
    _untie_in_config(owner)


def record_split_head(model: nn.Module) -> list[Finding]:
    """A head that the user has untied by hand, under a config that would tie it again on loading."""
    owner, head = _head(model)
    table = getattr(token_embedding(owner), "weight", None) if head is not None else None
    if table is None or head.weight is table or has_adapters(model) or head.weight.is_meta:
        return []
    config = text_config(owner) if is_transformers_4() else owner.config
    if not getattr(config, _TIES, False) or _count_weights(owner, False) == _count_weights(owner, True):
        return []
    message = f"The head is not tied to the embeddings, but the config has {_TIES}, so loading would lose one of them."
    if _why_not_untied(model, owner):
        return [Finding("lost-in-save", "warning", message, "Tie them again, with model.tie_weights().")]
    _untie_in_config(owner)
    return [Finding("lost-in-save", "warning", f"{message} It is now false.", f"Set config.{_TIES} = False yourself.")]


def head_that_servers_drop(model: nn.Module) -> list[Finding]:
    """A warning if the head trains apart from the embeddings, in a model whose head some servers never read."""
    owner, head = _head(model)
    if head is None or not head.weight.requires_grad or is_head_tied(model):
        return []
    model_type = getattr(text_config(owner), "model_type", "")
    if model_type not in _ALWAYS_TIED_BY:
        return []
    message = (
        f"The head trains apart from the embeddings, but for {model_type} models {_ALWAYS_TIED_BY[model_type]} will "
        "drop such a head, or refuse the model. transformers loads it."
    )
    fix = "To serve it there, leave the head tied. To train it with the embeddings, name it in keep."
    return [Finding("head-not-served", "warning", message, fix)]


def _untie_in_config(owner: Any) -> None:
    for module in owner.modules():
        if hasattr(config := getattr(module, "config", None), _TIES):
            setattr(config, _TIES, False)
    getattr(owner, "all_tied_weights_keys", {}).clear()


def _why_not_untied(model: nn.Module, owner: Any) -> str | None:
    if has_adapters(model):
        return 'An adapter is saved without the head: name the head in modules_to_save, such as ["lm_head"].'
    if (
        _TIES in inspect.unwrap(type(owner).forward).__code__.co_names
        or _count_weights(owner, False) - _count_weights(owner, True) != 1
    ):
        return (
            f"For {type(owner).__name__}, {_TIES} does more than tie the head, so the save would load as another "
            "model. To train the head with the embeddings, name it in keep."
        )
    return None


def _count_weights(owner: Any, ties: bool) -> int:
    """Of this model, were it loaded with that value in its config."""
    settings = owner.config.to_dict() | {_TIES: ties}
    settings |= {
        key: part | {_TIES: ties} for key, part in settings.items() if isinstance(part, dict) and _TIES in part
    }
    with on_meta():
        reloaded = type(owner)(type(owner.config).from_dict(settings))
    reloaded.tie_weights()
    return len(list(reloaded.parameters()))


class TwinTokens:
    """Looks through the labels of the first batches. A few columns of the head are enough to tell."""

    def __init__(self, model: nn.Module, tokenizer: Any) -> None:
        """Before the engine is built. Under ZeRO-3 all ranks call it."""
        self.tokenizer, self.rows, self.batches_left = getattr(tokenizer, "tokenizer", tokenizer), None, _BATCHES
        weight: Any = getattr(_head(model)[1], "weight", None)
        if type(weight) is not nn.Parameter or weight.requires_grad or weight.is_meta or is_dtensor(weight):
            return
        with gathered(weight):
            if weight.ndim == 2 and weight.shape[1] >= 16:  # in fewer dimensions, chance makes twins
                self.rows = weight[:, :: -(-weight.shape[1] // _COLUMNS)].to("cpu", torch.float32, copy=True)
                self.rows -= self.rows.mean(0)
        self.fix = "Pass untie_head=True (--freeze_untie_head)." if is_head_tied(model) else "Let the head train."
        self.fix = "Name the head in PEFT's modules_to_save." if has_adapters(model) else self.fix

    def look_at(self, labels: Any) -> None:
        if self.rows is None or not isinstance(labels, torch.Tensor) or labels.is_floating_point() or labels.ndim != 2:
            return
        rows, ids = self.rows.to(labels.device), labels.unique()
        ids, near = ids[(ids >= 0) & (ids < len(rows))], _TWIN_DISTANCE * rows.norm(dim=1).median()
        counts = [n - 1 for part in ids.split(_COLUMNS) for n in (torch.cdist(rows[part], rows) < near).sum(1).tolist()]
        twins = {token: n for token, n in zip(ids.tolist(), counts, strict=True) if n > 0}
        self.batches_left -= 1
        self.rows = self.rows if self.batches_left and not twins else None
        if twins:
            name = getattr(self.tokenizer, "convert_ids_to_tokens", lambda token: None)
            listed = some(f"{name(token) or token!r} ({n} near-twins)" for token, n in twins.items())
            message = (
                f"The labels hold tokens that the frozen head cannot tell from others: {listed}. The model cannot "
                "learn to say them; if one ends a turn, it will not learn to stop."
            )
            tell(Finding("twin-tokens", "warning", message, self.fix))
