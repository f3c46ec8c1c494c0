"""Models that several areas test with."""

from functools import partial

import torch
import transformers
from transformers import AutoConfig

from helpers import tiny


def llava():
    torch.manual_seed(0)
    vision = dict(
        hidden_size=16, intermediate_size=16, num_hidden_layers=4, num_attention_heads=2, image_size=8, patch_size=4
    )
    parts = dict(vision_config=transformers.CLIPVisionConfig(**vision), text_config=tiny.config())
    config = transformers.LlavaConfig(**parts, image_token_index=tiny.VOCAB - 1)
    return transformers.LlavaForConditionalGeneration(config)


def with_images():
    data = tiny.samples()
    for sample in data:
        sample["input_ids"][:4] = tiny.VOCAB - 1
        sample["pixel_values"] = torch.ones(3, 8, 8) * sample["input_ids"][5] / 50
    return data


def from_bf16(kind="llama", **changes):
    """As a Hub model is when loaded in fp32."""
    subject = tiny.model(kind, **changes)
    for weight in subject.parameters():
        weight.data = weight.data.bfloat16().float()
    return subject


def narrow_share(subject):
    frozen = [getattr(weight, "_local_tensor", weight) for weight in subject.parameters() if not weight.requires_grad]
    return sum(weight.numel() for weight in frozen if weight.element_size() == 2) / sum(map(torch.numel, frozen))


# model_type, layers, hidden, FFN, heads, KV heads, vocabulary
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
ONE = dict(per_device_train_batch_size=1, bf16=True, gradient_checkpointing=True, seq_len=2048, gpu_memory="80GB")


def reported(name):
    kind, *sizes = REPORTED[name]
    fields = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
    settings = dict(zip(fields.split(), sizes, strict=True), tie_word_embeddings=name == "chatglm-6b")
    AutoConfig.for_model(kind, **settings).save_pretrained(name)
    return name


def with_masters(subject):
    """What trainable_dtype does, by hand: a bf16 model, frozen, with the rest in fp32."""
    return widened(tiny.by_hand(subject, *tiny.llama_prefix()))


def widened(subject):
    """What trains is held in fp32. Fused experts, which autocast does not know, are cast to bf16 for each call."""
    for weight in subject.parameters():
        weight.data = weight.data.float() if weight.requires_grad else weight.data
    for name, weight in subject.named_parameters():
        if name.endswith("experts.down_proj") and weight.requires_grad:
            experts = subject.get_submodule(name.rpartition(".")[0])
            experts.forward = partial(in_bf16, experts)
    return subject


def in_bf16(module, *args):
    masters = dict(module._parameters)
    if torch.is_autocast_enabled(tiny.DEVICE):
        module._parameters.update({name: weight.bfloat16() for name, weight in masters.items()})
    try:
        return type(module).forward(module, *args)
    finally:
        module._parameters.update(masters)


def untied(subject):
    """What untie_head does, by hand."""
    subject.lm_head.weight = torch.nn.Parameter(subject.lm_head.weight.detach().clone())
    subject.config.tie_word_embeddings = False
    return subject


DEEP = dict(num_hidden_layers=8)


def spaced_by_hand(subject):
    """What FreezeTopN(2, train_every=2) does to eight layers."""
    return tiny.by_hand(subject, *tiny.llama_prefix(3), "layers.4", "layers.6")
