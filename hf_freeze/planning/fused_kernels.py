"""What the kernels of Liger, TRL and the quantizers allocate. These stand-ins compute nothing."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ..models.patching import replaced

# For any other model_type, --use_liger_kernel does nothing, or came after Liger 0.8.
LIGER_MODELS = """deepseek_v2 deepseek_v3 exaone4 falcon_h1 gemma gemma2 gemma3 gemma3_text gemma4 gemma4_text glm4
    glm4v glm4v_moe gpt_oss granite hunyuan_v1_dense hunyuan_v1_moe internvl llama llama4 llama4_text llava ministral
    mistral mixtral mllama olmo2 olmo3 paligemma phi3 qwen2 qwen2_5_vl qwen2_vl qwen3 qwen3_5 qwen3_5_moe
    qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe smollm3 smolvlm""".split()
_TRL_TILE = (4096, 32768)  # tokens by vocabulary


@dataclass(frozen=True)
class _Footprint:
    shape: tuple[int, ...]  # of the result
    dtype: torch.dtype
    scratch: int = 0  # bytes, during each pass
    keeps_inputs: bool = True


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, footprint: _Footprint, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.footprint, ctx.layouts = footprint, [(tensor.shape, tensor.dtype) for tensor in inputs]
        ctx.save_for_backward(*inputs if footprint.keeps_inputs else ())
        scratch = inputs[0].new_empty(footprint.scratch, dtype=torch.uint8)
        return scratch.new_empty(footprint.shape, dtype=footprint.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:  # type: ignore[override]
        like = (*ctx.saved_tensors, gradient)[0]  # reading them is what makes a checkpoint compute again
        scratch = like.new_empty(ctx.footprint.scratch, dtype=torch.uint8)
        layouts = zip(ctx.layouts, ctx.needs_input_grad[1:], strict=True)
        return None, *(scratch.new_empty(shape, dtype=dtype) if needed else None for (shape, dtype), needed in layouts)


def _computed_in(tensor: torch.Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else tensor.dtype


def fused_loss(kind: str, hidden: torch.Tensor, head: torch.Tensor) -> torch.Tensor:
    tokens, (vocabulary, width), item_size = math.prod(hidden.shape[:-1]), head.shape, _computed_in(hidden).itemsize
    if kind == "TRL":
        # Both gradients are summed in fp32, and then cast.
        summed = sum(4 * t.numel() for t in (hidden, head) if t.requires_grad and t.element_size() < 4)
        scratch = min(tokens, _TRL_TILE[0]) * _TRL_TILE[1] * item_size + summed + hidden.nbytes
    else:
        # A chunk's logits are about as large as the hidden states, and one chunk outlives the making of the next.
        chunk = 2 ** math.ceil(math.log2(math.ceil(tokens / math.ceil(vocabulary / width))))
        scratch = (2 * chunk * vocabulary + head.numel() * (head.element_size() != item_size)) * item_size
    return _Kernel.apply(_Footprint((), torch.float32, scratch), hidden, head)


@contextmanager
def liger_layers(model: nn.Module) -> Iterator[None]:
    """Its norms and gated activations keep their inputs, and nothing in between."""
    with ExitStack() as undo:
        for module in model.modules():
            if type(module).__name__.endswith("RMSNorm") and "weight" in dict(module.named_parameters()):
                undo.enter_context(replaced(module, "forward", partial(_norm, module)))
            elif {"gate_proj", "up_proj", "down_proj"} <= dict(module.named_children()).keys():
                undo.enter_context(replaced(module, "forward", partial(_gated_mlp, module)))
        yield


def _norm(module: Any, hidden: torch.Tensor) -> torch.Tensor:
    return _Kernel.apply(_Footprint(hidden.shape, hidden.dtype), hidden, module.weight)


def _gated_mlp(module: Any, hidden: torch.Tensor) -> torch.Tensor:
    gate, up = module.gate_proj(hidden), module.up_proj(hidden)
    return module.down_proj(_Kernel.apply(_Footprint(gate.shape, gate.dtype), gate, up))


def quantized_matmul(module: Any, hidden: torch.Tensor) -> torch.Tensor:
    """The weight is unpacked for each pass, and dropped after it."""
    outputs = module.weight.numel() // hidden.shape[-1]
    footprint = _Footprint((*hidden.shape[:-1], outputs), hidden.dtype, 2 * module.weight.numel(), keeps_inputs=False)
    return _Kernel.apply(footprint, hidden)
