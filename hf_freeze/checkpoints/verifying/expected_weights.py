"""What a sound save of a model holds."""

from torch import nn

from ...engines.tensors import full_shape
from ...models.adapters import has_adapters
from ...models.tree import is_quantized, parameters_by_name, plain_name, token_embedding, unwrapped
from ...versions import is_transformers_4
from ..files.key_map import KeyMap


class ExpectedWeights(KeyMap):
    """The weights that a save of a model must fill, and what it may lack or have besides."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        model = unwrapped(model)
        weights = parameters_by_name(model, aliases=True)
        self.buffers = {plain_name(name) for name, _ in model.named_buffers(remove_duplicate=False)}
        embedding = getattr(token_embedding(model), "weight", None)
        # The embedding's number of rows, as a set of one. It is empty if the model declares no embedding.
        self.vocabulary_sizes = {self.shapes[name][0] for name, weight in weights.items() if weight is embedding}
        self._hidden_shape = None if embedding is None else full_shape(embedding)[-1:]  # (hidden size,)
        self.is_adapter = has_adapters(model)
        self.is_quantized = is_quantized(model)
        # Regular expressions for the weights that a save may lack.
        self.optional = _patterns(model, "_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_save")
        # Regular expressions for the extra keys that a save may have.
        self.harmless = _patterns(model, "_keys_to_ignore_on_load_unexpected")
        self.heads_that_files_untie = heads_that_files_untie(model)

    def ends_a_block(self, name: str) -> bool:
        """Return whether a weight may be the last step of an attention block, an MLP or a small head.

        People zero such a weight on purpose, to switch the block off. This is a guess from shapes and order.
        """
        shape = self.shapes[name]
        if shape[:1] == self._hidden_shape:
            return True  # its output is as wide as the hidden state
        # Otherwise it must be its block's last matrix, as a classifier's is. The LM head does not count.
        last_matrix = None
        for other, other_shape in self.shapes.items():
            if len(other_shape) > 1 and _block_of(other) == _block_of(name):
                last_matrix = other
        return name == last_matrix and shape[0] not in self.vocabulary_sizes


def heads_that_files_untie(model: nn.Module) -> set[str]:
    """Name an encoder-decoder's head on transformers 5, which ties every T5's config and lets the files decide."""
    if is_transformers_4() or not getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return set()
    return {"lm_head.weight"} if hasattr(model, "lm_head") else set()


def _block_of(name: str) -> str:
    """Return "layers.0.mlp" for "layers.0.mlp.up_proj.weight"."""
    return name.rsplit(".", 2)[0]


def _patterns(model: nn.Module, *attributes: str) -> list[str]:
    """Join the lists in some attributes of the model, any of which may be absent or None."""
    patterns: list[str] = []
    for attribute in attributes:
        patterns.extend(getattr(model, attribute, None) or ())
    return patterns
