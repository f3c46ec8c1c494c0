"""Models that several areas test with."""

from functools import partial

import torch
import transformers
from transformers import AutoConfig

from helpers import tiny


def llava():
    """A tiny LLaVA with seeded weights."""
    torch.manual_seed(0)
    vision = transformers.CLIPVisionConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=4, num_attention_heads=2, image_size=8, patch_size=4
    )
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny.config(), image_token_index=tiny.VOCAB - 1)
    return transformers.LlavaForConditionalGeneration(config)


def with_images():
    """Samples for `llava`, each with an image."""
    data = tiny.samples()
    for sample in data:
        sample["input_ids"][:4] = tiny.VOCAB - 1  # an image token for each of the four patches
        sample["pixel_values"] = torch.ones(3, 8, 8) * sample["input_ids"][5] / 50
    return data


def from_bf16(kind="llama", **changes):
    """An fp32 model whose values are exact in bf16, as a Hub model's are when it is loaded in fp32."""
    subject = tiny.model(kind, **changes)
    for weight in subject.parameters():
        weight.data = weight.data.bfloat16().float()
    return subject


def narrow_share(subject):
    """The share of this rank's frozen parameters that are stored in 16 bits."""
    total = 0
    in_16_bits = 0
    for weight in subject.parameters():
        if weight.requires_grad:
            continue
        local = getattr(weight, "_local_tensor", weight)  # this rank's part of a DTensor
        total += local.numel()
        if local.element_size() == 2:
            in_16_bits += local.numel()
    return in_16_bits / total


# The sizes of real models from reported runs: model_type, layers, hidden, FFN, heads, KV heads, vocabulary
REPORTED = {
    "qwen-72b": ("qwen2", 80, 8192, 24576, 64, 64, 152064),
    "wizardlm-8x22b": ("mixtral", 56, 6144, 16384, 48, 8, 32000),
    "deepseek-33b": ("llama", 62, 7168, 19200, 56, 8, 32256),
    "llama-7b": ("llama", 32, 4096, 11008, 32, 32, 32000),
    "qwen2.5-7b": ("qwen2", 28, 3584, 18944, 28, 4, 152064),
    "qwen2.5-32b": ("qwen2", 64, 5120, 27648, 40, 8, 152064),
    "llama-3-70b": ("llama", 80, 8192, 28672, 64, 8, 128256),
    "chatglm-6b": ("gpt_neox", 28, 4096, 16384, 32, 32, 130528),
}
# The planner's settings for a micro-batch of one on an 80 GB GPU.
ONE = dict(per_device_train_batch_size=1, bf16=True, gradient_checkpointing=True, seq_len=2048, gpu_memory="80GB")


def reported(name, **changes):
    """Save the config of a model in REPORTED to a folder of that name, and return the name."""
    kind, layers, hidden, ffn, heads, kv_heads, vocabulary = REPORTED[name]
    config = AutoConfig.for_model(
        kind,
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=ffn,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        tie_word_embeddings=name == "chatglm-6b",
        **changes,
    )
    config.save_pretrained(name)
    return name


def with_masters(subject):
    """Do by hand what trainable_dtype does: freeze a bf16 model's embeddings and two layers; cast the rest to fp32."""
    return widened(tiny.by_hand(subject, *tiny.llama_prefix()))


def widened(subject):
    """Cast the trainable weights to fp32. Trainable fused experts are cast back to bf16 for each call."""
    for weight in subject.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    for name, weight in subject.named_parameters():
        if name.endswith("experts.down_proj") and weight.requires_grad:
            experts = subject.get_submodule(name.rpartition(".")[0])
            experts.forward = partial(in_bf16, experts)  # autocast does not know fused experts
    return subject


def in_bf16(module, *args):
    """Run a module's forward, on bf16 copies of its weights if autocast is on."""
    masters = dict(module._parameters)
    if torch.is_autocast_enabled(tiny.DEVICE):
        module._parameters.update({name: weight.bfloat16() for name, weight in masters.items()})
    try:
        return type(module).forward(module, *args)
    finally:
        module._parameters.update(masters)


def untied(subject):
    """Do by hand what untie_head does: give the head a weight of its own."""
    subject.lm_head.weight = torch.nn.Parameter(subject.lm_head.weight.detach().clone())
    subject.config.tie_word_embeddings = False
    return subject


DEEP = dict(num_hidden_layers=8)


def spaced_by_hand(subject):
    """Freeze by hand what FreezeTopN(2, train_every=2) freezes of eight layers."""
    return tiny.by_hand(subject, *tiny.llama_prefix(3), "layers.4", "layers.6")
