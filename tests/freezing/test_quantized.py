"""A model that bitsandbytes has quantized trains without adapters, if its tail is in full precision."""

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from helpers import tiny
from hf_freeze import FreezeError, FreezeTopN, verify_checkpoint


def quantized(bits=4):
    import bitsandbytes  # noqa: F401 - so that the test skips without it

    tail = ["model.layers.2", "model.layers.3", "lm_head"]
    config = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, llm_int8_skip_modules=tail)
    folder = tiny.saved_model(hidden_size=64, intermediate_size=128)
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.float32, device_map=tiny.DEVICE
    )


@pytest.mark.parametrize("bits", [4, 8])
def test_it_trains_as_by_hand_saves_and_loads(bits):
    with pytest.raises(ValueError, match="purely quantized"):
        tiny.trainer(quantized(bits))
    plain = tiny.by_hand(quantized(bits), *tiny.llama_prefix())
    plain.is_quantized = False
    with tiny.warned() as warnings:
        run = tiny.train(quantized(bits), FreezeTopN(2), save_strategy="steps", save_steps=2)
        run.save_model()
    tiny.assert_same_run(run, tiny.train(plain))
    assert run.model.is_quantized and not warnings and verify_checkpoint("out").verdict == "ok"
    ids, loaded = (
        tiny.samples()[0]["input_ids"][None].to(tiny.DEVICE),
        AutoModelForCausalLM.from_pretrained("out", dtype=torch.float32, device_map=tiny.DEVICE),
    )
    torch.testing.assert_close(loaded(ids).logits, run.model.eval()(ids).logits, atol=1e-2, rtol=0)


def test_a_quantized_layer_that_is_to_train_is_refused_and_so_is_streaming_in_8_bits():
    with pytest.raises(FreezeError, match="Layers 1 are to train.*llm_int8_skip_modules"):
        tiny.trainer(quantized(), FreezeTopN(1))
    with pytest.raises(FreezeError, match="quantized this way.*4 bits"):
        tiny.trainer(quantized(8), FreezeTopN(2, stream_weights=True))
