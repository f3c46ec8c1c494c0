"""Small stand-ins for remote code, with the habits that matter: first-generation Qwen and ChatGLM."""

import torch
import torch.utils.checkpoint
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from helpers.tiny import VOCAB

WIDTH = 32


class Block(nn.Module):
    """A decoder layer of attention alone that returns a tuple. `sequence_dim` is the sequence's axis in its input."""

    def __init__(self, sequence_dim):
        super().__init__()
        self.sequence_dim = sequence_dim
        self.norm = nn.LayerNorm(WIDTH)
        self.query_key_value = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.dense = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden, use_cache=False):
        projected = self.query_key_value(self.norm(hidden))
        batch_first = projected.transpose(1, self.sequence_dim)  # swaps axes 0 and 1 only if the sequence is first
        query, key, value = batch_first.chunk(3, -1)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.dense(mixed.transpose(1, self.sequence_dim))
        return (hidden, (key, value)) if use_cache else (hidden,)


class OldStyle(PreTrainedModel):
    """A model that switches checkpointing on in the old way, by a flag on its modules."""

    supports_gradient_checkpointing = True

    def _set_gradient_checkpointing(self, module, value=False):
        if hasattr(module, "gradient_checkpointing"):
            module.gradient_checkpointing = value

    def _init_weights(self, module):
        pass

    def scored(self, logits, labels):
        """Return a model output with the logits and their next-token cross-entropy loss."""
        loss = nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        return CausalLMOutput(loss=loss, logits=logits)


class QwenConfig(PretrainedConfig):
    """The config of `Qwen`."""

    model_type = "qwen_lookalike"
    num_hidden_layers = 4
    hidden_size = WIDTH
    vocab_size = VOCAB
    tie_word_embeddings = False


class QwenBody(nn.Module):
    """Keeps its layers in `h`, zips over them, and checkpoints a closure around each."""

    def __init__(self):
        super().__init__()
        self.gradient_checkpointing = False
        self.wte = nn.Embedding(VOCAB, WIDTH)
        self.h = nn.ModuleList(Block(sequence_dim=1) for _ in range(4))
        self.ln_f = nn.LayerNorm(WIDTH)

    def forward(self, input_ids, use_cache=True):
        hidden = self.wte(input_ids)
        if self.gradient_checkpointing and self.training:
            use_cache = False
        past_key_values = [None] * len(self.h)
        for block, _ in zip(self.h, past_key_values, strict=True):
            if self.gradient_checkpointing and self.training:

                def bound(module):
                    return lambda *inputs: module(*inputs, use_cache)

                outputs = torch.utils.checkpoint.checkpoint(bound(block), hidden, use_reentrant=True)
            else:
                outputs = block(hidden, use_cache=use_cache)
            hidden = outputs[0]
        return self.ln_f(hidden)


class Qwen(OldStyle):
    """A stand-in for first-generation Qwen."""

    config_class = QwenConfig
    base_model_prefix = "transformer"

    def __init__(self, config):
        super().__init__(config)
        self.transformer = QwenBody()
        self.lm_head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.post_init()

    def get_input_embeddings(self):
        return self.transformer.wte

    def get_output_embeddings(self):
        return self.lm_head

    def forward(self, input_ids, labels):
        logits = self.lm_head(self.transformer(input_ids))
        return self.scored(logits, labels)


class GlmConfig(PretrainedConfig):
    """The config of `ChatGlm`, which has `num_layers` in place of `num_hidden_layers`."""

    model_type = "chatglm_lookalike"
    num_layers = 4
    hidden_size = WIDTH
    vocab_size = VOCAB
    tie_word_embeddings = False


class GlmEncoder(nn.Module):
    """Fetches its layers by index, and registers its final norm before them."""

    def __init__(self):
        super().__init__()
        self.gradient_checkpointing = False
        self.final_layernorm = nn.LayerNorm(WIDTH)
        self.layers = nn.ModuleList(Block(sequence_dim=0) for _ in range(4))

    def _get_layer(self, index):
        return self.layers[index]

    def forward(self, hidden, use_cache=False):
        for index in range(4):
            layer = self._get_layer(index)
            if self.gradient_checkpointing and self.training:
                hidden = torch.utils.checkpoint.checkpoint(layer, hidden, use_cache, use_reentrant=True)[0]
            else:
                hidden = layer(hidden, use_cache=use_cache)[0]
        return self.final_layernorm(hidden)


class GlmBody(nn.Module):
    """Puts the sequence axis first, and owns the output layer."""

    def __init__(self):
        super().__init__()
        self.word_embeddings = nn.Embedding(VOCAB, WIDTH)
        self.encoder = GlmEncoder()
        self.output_layer = nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, input_ids):
        return self.encoder(self.word_embeddings(input_ids).transpose(0, 1))


class ChatGlm(OldStyle):
    """A stand-in for ChatGLM, which has no `get_output_embeddings`."""

    config_class = GlmConfig
    base_model_prefix = "transformer"

    def __init__(self, config):
        super().__init__(config)
        self.transformer = GlmBody()
        self.post_init()

    def get_input_embeddings(self):
        return self.transformer.word_embeddings

    def forward(self, input_ids, labels):
        sequence_first = self.transformer.output_layer(self.transformer(input_ids))
        return self.scored(sequence_first.transpose(0, 1), labels)


def qwen():
    """A `Qwen` with seeded weights."""
    torch.manual_seed(0)
    return Qwen(QwenConfig())


def chatglm():
    """A `ChatGlm` with seeded weights."""
    torch.manual_seed(0)
    return ChatGlm(GlmConfig())
