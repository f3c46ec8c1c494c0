"""The sums agree between the host, the device and a file, however a weight is split, and they see its order."""

import random

import pytest
import torch
from safetensors.torch import save_file

from helpers import tiny
from hf_freeze.checkpoints.files.safetensors_file import read_safetensors
from hf_freeze.checkpoints.verifying.bit_sums import BitSums
from hf_freeze.checkpoints.verifying.fingerprints import on_device
from hf_freeze.checkpoints.verifying.tensor_pass import scan


@pytest.mark.parametrize("seed", range(12))
def test_sums_of_any_split_are_those_of_the_file(seed, tmp_path):
    draw = random.Random(seed)
    count = draw.choice([2, 1023, 1024, 5000, 300_001, 2**22 + 5])
    dtype = [torch.float32, torch.bfloat16, torch.float16][seed % 3]
    weight = torch.randn(count, generator=torch.Generator().manual_seed(seed)).to(dtype)
    save_file({"held": weight, "widened": weight.float().clone()}, tmp_path / "w.safetensors")
    held, widened = (scan(tensor, True) for tensor in read_safetensors(tmp_path / "w.safetensors").tensors)
    weight = weight.to(tiny.DEVICE)
    parts = [on_device(part) for part in weight.tensor_split([draw.randrange(1, count)])]
    assert sum((sums for sums, _ in parts), BitSums()) == held.sums == widened.sums
    assert max(peak for _, peak in parts) == held.peak

    pair = [weight.argmin().item(), weight.argmax().item()]
    weight[pair] = weight[pair[::-1]]
    swapped = on_device(weight)[0]
    assert swapped.plain == held.sums.plain and swapped != held.sums
