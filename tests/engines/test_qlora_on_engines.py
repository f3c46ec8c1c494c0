"""QLoRA on real engines, as the planner's sharded recipes have it."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from helpers import tiny, two_ranks
from hf_freeze import FreezeTopN, verify_checkpoint
from hf_freeze.engines.tensors import local_part

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not tiny.V5, reason="transformers 4 shards it only on a GPU")]


def qlora_under(engine, storage):
    def load():
        torch.manual_seed(0)
        packing = dict(bnb_4bit_quant_storage=storage, bnb_4bit_compute_dtype="bfloat16", bnb_4bit_quant_type="nf4")
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True, **packing)
        model = AutoModelForCausalLM.from_pretrained("base", dtype="bfloat16", quantization_config=config)
        return tiny.with_lora(model)

    run = two_ranks.trainer(engine, load, FreezeTopN(0), bf16=True, max_steps=2, folder=f"{engine}-{storage}")
    loss = run.train().training_loss
    two_ranks.assert_engine(run, engine)
    run.save_model()
    held = sum(
        local_part(weight).nbytes
        for name, weight in run.model.named_parameters()
        if "mlp.up_proj" in name and "lora" not in name
    )
    return loss, held


def with_each_storage(engine):
    return qlora_under("ddp", "uint8"), qlora_under(engine, "bfloat16")


@pytest.mark.parametrize("engine", ["fsdp2", "zero3"])
def test_4_bit_weights_that_are_stored_as_floats_are_sharded_and_train_as_whole_ones(engine):
    pytest.importorskip("bitsandbytes")
    tiny.model(hidden_size=64, intermediate_size=128).bfloat16().save_pretrained("base")
    ((whole_loss, whole_bytes), (loss, n_bytes)), _ = two_ranks.launch(with_each_storage, engine)
    assert loss == pytest.approx(whole_loss, rel=0.01) and n_bytes == whole_bytes / 2
    adapter = load_file(f"{engine}-bfloat16/adapter_model.safetensors")
    assert all(tensor.any() for tensor in adapter.values()) and verify_checkpoint(f"{engine}-bfloat16").verdict == "ok"
