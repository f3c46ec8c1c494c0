"""Tiny published models of every family, each with its data and the class that fine-tunes it.

As a program, it saves bases and computes outputs on request, so that another release of transformers can do so.
"""

import json
import sys
from typing import NamedTuple

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer

from helpers import tiny

CAUSAL = "AutoModelForCausalLM"
LONG_ROPE = dict(rope_theta=5e5)
SHARP = dict(initializer_range=0.2)  # so that attention, and with it RoPE, shows in the logits
IMAGE_TOKEN = tiny.VOCAB - 1
VISION = dict(
    hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
)
TWO_STACKS = dict(vocab_size=tiny.VOCAB, d_model=32, encoder_layers=4, decoder_layers=4, encoder_ffn_dim=48)
TWO_STACKS |= dict(decoder_ffn_dim=48, encoder_attention_heads=4, decoder_attention_heads=4, decoder_start_token_id=1)
TWO_STACKS |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=2)


class Family(NamedTuple):
    config: object  # a function that makes it
    published_as: str  # an auto class
    tuned_as: str
    targets: tuple  # for LoRA
    inputs: str = "text"
    loading: dict = {}


def text(kind, **changes):
    return lambda: tiny.config(kind, **SHARP, **changes)


def causal(kind, targets=("q_proj", "v_proj"), **changes):
    return Family(text(kind, **changes), CAUSAL, CAUSAL, targets)


def llava():
    vision = transformers.CLIPVisionConfig(**VISION)
    return transformers.LlavaConfig(
        vision_config=vision, text_config=text("llama", **LONG_ROPE)(), image_token_index=IMAGE_TOKEN
    )


def gemma3():
    language = dict(tiny.SIZES, **SHARP, head_dim=8, layer_types=["sliding_attention", "full_attention"] * 2)
    tokens = dict(image_token_index=IMAGE_TOKEN, boi_token_index=IMAGE_TOKEN - 1, eoi_token_index=IMAGE_TOKEN - 1)
    return transformers.Gemma3Config(text_config=language, vision_config=VISION, mm_tokens_per_image=4, **tokens)


def qwen3_5():
    language = dict(tiny.SIZES, **SHARP, head_dim=8, layer_types=["full_attention"] * 4)
    vision = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32)
    return transformers.Qwen3_5Config(text_config=language, vision_config=vision)


def t5():
    sizes = dict(vocab_size=tiny.VOCAB, d_model=32, d_kv=8, d_ff=48, num_layers=4, num_heads=4)
    return transformers.T5Config(**sizes, decoder_start_token_id=0)


def whisper():
    sizes = dict(num_mel_bins=8, max_source_positions=10, max_target_positions=16)
    return transformers.WhisperConfig(**TWO_STACKS, **sizes, suppress_tokens=None, begin_suppress_tokens=None)


def wav2vec2():
    sizes = dict(conv_dim=(16, 16), conv_stride=(4, 4), conv_kernel=(8, 8), num_conv_pos_embeddings=8, layerdrop=0.0)
    return tiny.config("wav2vec2", **sizes, num_conv_pos_embedding_groups=2, mask_time_length=2)


PICTURES, SEQ2SEQ, CLASSIFIER = (
    "AutoModelForImageTextToText",
    "AutoModelForSeq2SeqLM",
    "AutoModelForSequenceClassification",
)
ATTENTION = ("q_proj", "v_proj")
FAMILIES = {
    "llama": causal("llama", **LONG_ROPE),
    "tied llama": causal("llama", **LONG_ROPE, tie_word_embeddings=True),
    "qwen3": causal("qwen3", **LONG_ROPE),
    "gemma2": causal("gemma2"),
    "gpt2": causal("gpt2", ("c_attn",)),
    "gpt_neox": causal("gpt_neox", ("query_key_value",)),
    "mixtral": causal("mixtral"),
    "qwen3_moe": causal("qwen3_moe", **LONG_ROPE),
    "llava": Family(llava, PICTURES, PICTURES, ATTENTION, "pictures"),
    "gemma3": Family(gemma3, PICTURES, PICTURES, ATTENTION, "pictures"),
    "qwen3_5 as text": Family(qwen3_5, PICTURES, CAUSAL, ATTENTION),
    "t5": Family(t5, SEQ2SEQ, SEQ2SEQ, ("q", "v")),
    "bart": Family(lambda: transformers.BartConfig(**TWO_STACKS), SEQ2SEQ, SEQ2SEQ, ATTENTION),
    "bert classifier": Family(
        text("bert"), "AutoModelForPreTraining", CLASSIFIER, ("query", "value"), "classes", dict(num_labels=3)
    ),
    "llama classifier": Family(
        text("llama", **LONG_ROPE), CAUSAL, CLASSIFIER, ATTENTION, "classes", dict(num_labels=3)
    ),
    "whisper": Family(whisper, "AutoModelForSpeechSeq2Seq", "AutoModelForSpeechSeq2Seq", ATTENTION, "spectrograms"),
    "wav2vec2": Family(wav2vec2, "AutoModelForCTC", "AutoModelForCTC", ATTENTION, "sound"),
}
ONLY_IN_5 = {"qwen3_5 as text"}
SENTENCE = "Hello <new>, world"


def save_base(name, folder, dtype="float32"):
    """Save a family's model in a few shards, with a tokenizer that has a chat template."""
    family = FAMILIES[name]
    torch.manual_seed(0)
    model = getattr(transformers, family.published_as).from_config(family.config())
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size="60KB")
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)


def samples(name, count=8):
    """Seeded samples with labels."""
    kind, chance = FAMILIES[name].inputs, torch.Generator().manual_seed(0)
    rows = []
    for index, sample in enumerate(tiny.samples(count)):
        ids = sample["input_ids"]
        with_picture = torch.cat([torch.full((4,), IMAGE_TOKEN), ids])
        by_kind = {
            "text": sample,
            "classes": dict(input_ids=ids, labels=index % 3),
            "pictures": dict(
                input_ids=with_picture,
                labels=with_picture.masked_fill(with_picture == IMAGE_TOKEN, -100),
                pixel_values=torch.randn(3, 8, 8, generator=chance),
                **({"token_type_ids": (with_picture == IMAGE_TOKEN).long()} if name == "gemma3" else {}),
            ),
            "spectrograms": dict(input_features=torch.randn(8, 20, generator=chance), labels=ids),
            "sound": dict(input_values=torch.randn(800, generator=chance), labels=ids[:3]),
        }
        rows.append(by_kind[kind])
    return rows


def logits(name, model):
    with torch.no_grad():
        return model.cpu().eval()(**transformers.default_data_collator(samples(name, 2))).logits.float()


def served(name, folder):
    """Load an export by the class that its config names. Return its logits, and its tokenizer's ids for a chat."""
    named = getattr(transformers, AutoConfig.from_pretrained(folder).architectures[0])
    model, info = named.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not info["missing_keys"] and not info["mismatched_keys"], info
    return logits(name, model), ids_of(AutoTokenizer.from_pretrained(folder))


def ids_of(tokenizer):
    chat = tokenizer.apply_chat_template([{"role": "user", "content": SENTENCE}], tokenize=False)
    return [*tokenizer(chat)["input_ids"], tokenizer.eos_token_id, tokenizer.pad_token_id]


if __name__ == "__main__":
    for line in sys.stdin:
        job, *arguments, answer_file = json.loads(line)
        try:
            answer = {"save_base": save_base, "served": served}[job](*arguments)
        except Exception as error:
            answer = repr(error)
        torch.save(answer, answer_file)
        print("done", flush=True)
