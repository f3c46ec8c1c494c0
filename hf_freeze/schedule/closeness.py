"""Whether two hidden states are the same but for rounding."""

import torch


def is_close(stored: torch.Tensor, fresh: torch.Tensor) -> bool:
    """Whether they agree on average. Other padding changes the order of sums, and with it the last bits."""
    if stored.shape != fresh.shape or stored.dtype != fresh.dtype:
        return False
    tolerance = 1e-3 if _is_full_precision(fresh) else 5e-2
    return bool(_relative_errors(stored, fresh).mean() <= tolerance)


def is_close_in_every_token(other: torch.Tensor, real: torch.Tensor) -> bool:
    """Whether no token differs by more than its last bits, which change when an expert gets other tokens."""
    tolerance = 1e-4 if _is_full_precision(real) else 2e-2
    return bool((_relative_errors(other, real) <= tolerance).all())


def _is_full_precision(hidden: torch.Tensor) -> bool:
    """Whether it is being computed in true fp32."""
    is_tf32 = hidden.is_cuda and _allows_tf32()  # which has no more bits than fp16
    return hidden.dtype == torch.float32 and not torch.is_autocast_enabled(hidden.device.type) and not is_tf32


def _allows_tf32() -> bool:
    # From torch 2.9 on, reading the older switches raises once the newer has been set. The newer shows both.
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)


def _relative_errors(other: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """For each token, the length of the difference over the length of the real vector."""
    error = (other.to(real.device).float() - real.float()).norm(dim=-1)
    return error / real.float().norm(dim=-1).clamp(min=1e-12)
