"""The output head: untying it from the embeddings, and noticing tokens that it cannot tell apart while it is frozen."""

import inspect
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from ..config.dialect import name_of, option
from ..engines.tensors import gathered, is_dtensor
from ..findings import Finding, FreezeError, tell
from ..models.adapters import has_adapters
from ..models.meta import on_meta
from ..models.tree import pretrained_models, text_config, token_embedding
from ..text import some
from ..versions import is_transformers_4

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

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

# Two rows of the head are twins if they are closer than this share of a typical row's distance from the mean. In
# SmolLM2, GPT-2, T5 and BERT, rows that pretraining never used lie within 0.07 of each other, and those of ordinary
# text at 0.3 or more from any other.
_TWIN_DISTANCE = 0.1
_MIN_COLUMNS = 16  # in fewer dimensions, chance makes twins
_MAX_SAMPLED_COLUMNS = 64  # a few columns of the head are enough to tell
_TOKENS_AT_A_TIME = 64  # limits the size of the matrix of distances
_BATCHES_TO_CHECK = 16


class _Head(NamedTuple):
    """An output head, and the transformers model that has it. Both are None if no model has one."""

    owner: "PreTrainedModel"
    module: nn.Module


def _find_head(model: nn.Module) -> _Head:
    for owner in pretrained_models(model).values():
        head = owner.get_output_embeddings()
        if hasattr(head, "weight"):
            return _Head(owner, head)
    return _Head(None, None)


def _embedding_weight(owner: "PreTrainedModel") -> nn.Parameter | None:
    return getattr(token_embedding(owner), "weight", None)


def is_head_tied(model: nn.Module) -> bool:
    """Whether the output head and the token embedding share one weight."""
    owner, head = _find_head(model)
    return head is not None and head.weight is _embedding_weight(owner)


def untie_head(model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> None:
    """Give the head its own copy of the embedding's weight, and add that copy to the optimizer if there is one.

    Under ZeRO-3 all ranks call it.
    """
    owner, head = _find_head(model)
    obstacle = _obstacle_to_untying(model, owner)
    if obstacle:
        raise FreezeError(f"untie_head cannot be used here. {obstacle}")
    tied_weight = head.weight
    with gathered(tied_weight):
        head.weight = nn.Parameter(tied_weight.detach().clone())
    groups = getattr(optimizer, "param_groups", None)
    if groups:
        group = _group_holding(tied_weight, groups)
        group["params"].append(head.weight)
        if "param_names" in group:
            group["param_names"].append("untied_head")
    _untie_in_config(owner)


def _group_holding(weight: nn.Parameter, groups: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the optimizer's parameter group that holds the weight, or else its first group."""
    for group in groups:
        if any(member is weight for member in group["params"]):
            return group
    return groups[0]


def reconcile_untied_head(model: nn.Module) -> list[Finding]:
    """Warn of a head that the user untied by hand but the config would tie on loading; correct the config if safe."""
    owner, head = _find_head(model)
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
    if _obstacle_to_untying(model, owner):
        return [Finding("lost-in-save", "warning", message, "Tie them again, with model.tie_weights().")]
    _untie_in_config(owner)
    fix = f"Set config.{_TIE_SETTING} = False yourself."
    return [Finding("lost-in-save", "warning", f"{message} It is now false.", fix)]


def warn_if_head_not_served(model: nn.Module) -> list[Finding]:
    """Warn if the head trains apart from the embeddings, in a model whose head some inference servers never read."""
    owner, head = _find_head(model)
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
        return 'An adapter is saved without the head: name the head in modules_to_save, such as ["lm_head"].'
    forward = inspect.unwrap(type(owner).forward)
    forward_reads_setting = _TIE_SETTING in forward.__code__.co_names
    if forward_reads_setting or _count_tied_by_setting(owner) != 1:
        return (
            f"For {type(owner).__name__}, {_TIE_SETTING} does more than tie the head, so the save would load as "
            "another model. To train the head with the embeddings, name it in keep."
        )
    return None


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


class TwinTokens:
    """Warns if the first batches' labels hold a token whose row in the frozen head is almost the same as another's.

    Such "twins" always get almost the same logit, so the model cannot learn to prefer one of them.
    """

    def __init__(self, model: nn.Module, tokenizer: "PreTrainedTokenizerBase | ProcessorMixin | None") -> None:
        """Copy a sample of the head. Call it before the engine is built; under ZeRO-3 all ranks call it."""
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds its tokenizer
        self.batches_left = _BATCHES_TO_CHECK
        self.rows: torch.Tensor | None = None  # one for each token; None when there is nothing more to check
        weight: Any = getattr(_find_head(model).module, "weight", None)
        if type(weight) is not nn.Parameter or weight.requires_grad or weight.is_meta or is_dtensor(weight):
            return
        with gathered(weight):
            self.rows = _centered_sample(weight)
        if has_adapters(model):
            self.fix = f"Name the head in PEFT's {name_of('modules_to_save')}."
        elif is_head_tied(model):
            self.fix = f"Pass {option('untie_head=True', freeze_untie_head=True)}."
        else:
            self.fix = "Let the head train."

    def check_labels(self, labels: object) -> None:
        """Check one batch's labels. Checking ends with the first warning, or after the first few batches."""
        if self.rows is None:
            return
        are_token_ids = isinstance(labels, torch.Tensor) and not labels.is_floating_point() and labels.ndim == 2
        if not are_token_ids:
            return
        twin_counts = _count_twins(self.rows, labels)
        self.batches_left -= 1
        if twin_counts or self.batches_left == 0:
            self.rows = None
        if twin_counts:
            listed = some(f"{self._token_name(token)!r} ({count} near-twins)" for token, count in twin_counts.items())
            message = (
                f"The labels hold tokens that the frozen head cannot tell from others: {listed}. The model cannot "
                "learn to say them; if one ends a turn, it will not learn to stop."
            )
            tell(Finding("twin-tokens", "warning", message, self.fix))

    def _token_name(self, token: int) -> str | int:
        """Return the token's text if the tokenizer knows it, or else its id."""
        tokenizer: Any = self.tokenizer
        if not hasattr(tokenizer, "convert_ids_to_tokens"):
            return token
        return tokenizer.convert_ids_to_tokens(token) or token


def _centered_sample(weight: torch.Tensor) -> torch.Tensor | None:
    """Return each token's row of the head, less the mean row, at evenly spaced columns, in fp32 on the CPU.

    None if the head is too narrow to judge.
    """
    if weight.ndim != 2 or weight.shape[1] < _MIN_COLUMNS:
        return None
    stride = math.ceil(weight.shape[1] / _MAX_SAMPLED_COLUMNS)
    rows = weight[:, ::stride].to("cpu", torch.float32, copy=True)
    rows -= rows.mean(0)
    return rows


def _count_twins(rows: torch.Tensor, labels: torch.Tensor) -> dict[int, int]:
    """For each token in the labels that has twins among the rows, return how many it has."""
    rows = rows.to(labels.device)
    tokens = labels.unique()
    tokens = tokens[(tokens >= 0) & (tokens < len(rows))]  # drops the ignored label, -100
    threshold = _TWIN_DISTANCE * rows.norm(dim=1).median()
    twin_counts = {}
    for chunk in tokens.split(_TOKENS_AT_A_TIME):
        near_counts = (torch.cdist(rows[chunk], rows) < threshold).sum(1)
        for token, near_count in zip(chunk.tolist(), near_counts.tolist(), strict=True):
            if near_count > 1:  # a row is near itself
                twin_counts[token] = near_count - 1
    return twin_counts
