"""Stand-ins for the kernels of Liger, TRL and the quantizers. They log what those allocate and compute."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ...models.patching import around
from .allocation_log import AllocationLog
from .operations import Operation, matmul, moving

# For any other model_type, --use_liger_kernel does nothing, or came after Liger 0.8.
LIGER_MODELS = """deepseek_v2 deepseek_v3 exaone4 falcon_h1 gemma gemma2 gemma3 gemma3_text gemma4 gemma4_text glm4
    glm4v glm4v_moe gpt_oss granite hunyuan_v1_dense hunyuan_v1_moe internvl llama llama4 llama4_text llava ministral
    mistral mixtral mllama olmo2 olmo3 paligemma phi3 qwen2 qwen2_5_vl qwen2_vl qwen3 qwen3_5 qwen3_5_moe
    qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe smollm3 smolvlm""".split()
# TRL computes the logits one tile at a time.
_TRL_TILE_TOKENS = 4096
_TRL_TILE_VOCABULARY = 32768

_Forward = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class _Footprint:
    """What a kernel allocates and computes."""

    shape: tuple[int, ...]  # of the result
    dtype: torch.dtype
    forward: Sequence[Operation]
    backward: Sequence[Operation]
    scratch: int = 0  # bytes, during each pass
    keeps_inputs: bool = True  # for the backward pass


class _Kernel(torch.autograd.Function):
    """An operation that only logs its footprint."""

    @staticmethod
    def forward(ctx: Any, log: AllocationLog, footprint: _Footprint, *inputs: torch.Tensor) -> torch.Tensor:
        """Allocate the scratch space and the result."""
        ctx.log, ctx.footprint = log, footprint
        for operation in footprint.forward:
            log.add_operation(operation)
        ctx.input_layouts = [(tensor.shape, tensor.dtype) for tensor in inputs]
        if footprint.keeps_inputs:
            ctx.save_for_backward(*inputs)
        scratch = inputs[0].new_empty(footprint.scratch, dtype=torch.uint8)
        return scratch.new_empty(footprint.shape, dtype=footprint.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        """Allocate the scratch space, and a gradient for each input that needs one."""
        template = _first_saved_tensor(ctx, default=gradient)
        for operation in ctx.footprint.backward:
            ctx.log.add_operation(operation)
        scratch = template.new_empty(ctx.footprint.scratch, dtype=torch.uint8)
        gradients: list[torch.Tensor | None] = [None, None]  # the log and the footprint have none
        for (shape, dtype), is_needed in zip(ctx.input_layouts, ctx.needs_input_grad[2:], strict=True):
            gradients.append(scratch.new_empty(shape, dtype=dtype) if is_needed else None)
        return tuple(gradients)


def _first_saved_tensor(ctx: Any, default: torch.Tensor) -> torch.Tensor:
    saved = ctx.saved_tensors  # reading them is what makes a checkpoint compute again
    return saved[0] if saved else default


def fused_loss(log: AllocationLog, kind: str, hidden: torch.Tensor, head: torch.Tensor) -> torch.Tensor:
    """Stand in for the loss of "TRL" or "Liger", which applies the `head` weight and never holds all the logits."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else hidden.dtype
    if kind == "TRL":
        scratch = _trl_scratch_bytes(hidden, head, dtype.itemsize)
    else:
        scratch = _liger_scratch_bytes(hidden, head, dtype.itemsize)
    tokens = math.prod(hidden.shape[:-1])
    vocabulary, width = head.shape
    product = matmul(tokens, width, vocabulary, dtype.itemsize)
    forward = [product, moving(2 * tokens * vocabulary * dtype.itemsize)]
    gradients = [product for tensor in (hidden, head) if tensor.requires_grad]
    backward = [*forward, *gradients] if kind == "TRL" else gradients  # TRL computes the logits again
    return _Kernel.apply(log, _Footprint((), torch.float32, forward, backward, scratch), hidden, head)


def _trl_scratch_bytes(hidden: torch.Tensor, head: torch.Tensor, item_size: int) -> int:
    """Return the temporary bytes of TRL's chunked loss: a tile of logits, fp32 gradient sums, one hidden state."""
    tokens = math.prod(hidden.shape[:-1])
    tile = min(tokens, _TRL_TILE_TOKENS) * _TRL_TILE_VOCABULARY * item_size
    # Both gradients are summed in fp32, and then cast.
    fp32_sums = 0
    for tensor in (hidden, head):
        if tensor.requires_grad and tensor.element_size() < 4:
            fp32_sums += 4 * tensor.numel()
    return tile + fp32_sums + hidden.nbytes


def _liger_scratch_bytes(hidden: torch.Tensor, head: torch.Tensor, item_size: int) -> int:
    """Return the temporary bytes of Liger's fused loss: two chunks of logits, and any cast copy of the head."""
    tokens = math.prod(hidden.shape[:-1])
    vocabulary, width = head.shape
    # A chunk's logits are about as large as the hidden states. Its length is rounded up to a power of two.
    chunks = math.ceil(vocabulary / width)
    chunk_tokens = 2 ** math.ceil(math.log2(math.ceil(tokens / chunks)))
    elements = 2 * chunk_tokens * vocabulary  # one chunk outlives the making of the next
    if head.element_size() != item_size:
        elements += head.numel()  # the head is cast
    return elements * item_size


@contextmanager
def liger_layers(log: AllocationLog, model: nn.Module) -> Iterator[None]:
    """Make the norms and gated MLPs allocate as Liger's do, which keep their inputs and nothing in between."""
    with ExitStack() as undo:
        for module in model.modules():
            if _is_rms_norm(module):
                undo.enter_context(around(module, "forward", partial(_liger_norm, log, module)))
            elif _is_gated_mlp(module):
                undo.enter_context(around(module, "forward", partial(_liger_mlp, log, module)))
        yield


def _is_rms_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith("RMSNorm") and "weight" in dict(module.named_parameters())


def _is_gated_mlp(module: nn.Module) -> bool:
    return {"gate_proj", "up_proj", "down_proj"}.issubset(dict(module.named_children()))


def _one_pass_over(tensor: torch.Tensor, forward: int, backward: int) -> _Footprint:
    """Describe a kernel whose result is like `tensor`, and which reads or writes so many of that size each way."""
    return _Footprint(tensor.shape, tensor.dtype, [moving(forward * tensor.nbytes)], [moving(backward * tensor.nbytes)])


def _liger_norm(log: AllocationLog, module: nn.Module, _original: _Forward, hidden: torch.Tensor) -> torch.Tensor:
    return _Kernel.apply(log, _one_pass_over(hidden, forward=2, backward=3), hidden, module.weight)


def _liger_mlp(log: AllocationLog, module: nn.Module, _original: _Forward, hidden: torch.Tensor) -> torch.Tensor:
    gate = module.gate_proj(hidden)
    up = module.up_proj(hidden)
    activated = _Kernel.apply(log, _one_pass_over(gate, forward=3, backward=5), gate, up)
    return module.down_proj(activated)


def quantized_matmul(log: AllocationLog, module: nn.Module, _original: _Forward, hidden: torch.Tensor) -> torch.Tensor:
    """Stand in for a quantized linear layer's forward. Its weight is unpacked for each pass, and dropped after it."""
    out_features = module.weight.numel() // hidden.shape[-1]
    unpacked_bytes = 2 * module.weight.numel()
    each_way = [moving(1.25 * unpacked_bytes), matmul(math.prod(hidden.shape[:-1]), hidden.shape[-1], out_features)]
    shape = (*hidden.shape[:-1], out_features)
    footprint = _Footprint(shape, hidden.dtype, each_way, each_way, unpacked_bytes, keeps_inputs=False)
    return _Kernel.apply(log, footprint, hidden)
