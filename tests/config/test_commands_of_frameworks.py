"""Reading the flags of TRL, LLaMA-Factory, ms-swift and axolotl."""

import random

import pytest

from hf_freeze import FreezeError
from hf_freeze.config.commands import read_command
from hf_freeze.config.flag_names import NAMES
from hf_freeze.config.trainer_arguments import DEFAULTS, split_flags

ALL = ("all-linear",)


def read(words):
    return read_command(dict(split_flags(words.split())))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--finetuning_type lora --lora_target q_proj,v_proj", dict(lora_rank=8, lora_targets=("q_proj", "v_proj"))),
        ("--stage sft --template qwen --quantization_bit 4", dict(lora_rank=8, lora_targets=ALL, bits=4)),
        ("--finetuning_type full --lora_rank 8 --flash_attn fa2", dict(attention="flash_attention_2")),
        ("--train_type lora --lora_rank 32 --quant_bits 8", dict(lora_rank=32, lora_targets=ALL, bits=8)),
        ("--train_type full --torch_dtype bfloat16", dict(dtype="bfloat16")),
        ("--adapter qlora --lora_r 16 --lora_target_linear true", dict(lora_rank=16, lora_targets=ALL, bits=4)),
        ("--use_peft --lora_r 16 --load_in_4bit", dict(lora_rank=16, bits=4, double_quant=False)),
        ("--use_peft false --lora_r 16 --load_in_4bit --load_in_4bit false", dict(double_quant=False)),
    ],
)
def test_how_the_model_is_loaded(words, expected):
    command = read(words)
    usual = dict(attention=None, lora_rank=None, lora_targets=(), bits=None, double_quant=True)
    assert vars(command.loading).items() >= {**usual, **expected}.items()
    assert not command.unknown and not command.not_modelled


def test_any_mix_of_flags_is_read_or_refused_clearly_and_none_is_dropped():
    draw = random.Random(0)
    values = ["", "true", "false", "0", "4", "-2", "1.5", "lora", "freeze", "all", "none", "a b", "{", "1e999"]
    for _ in range(1500):
        flags = [f"--{name} {draw.choice(values)}" for name in draw.sample(sorted({*NAMES, *DEFAULTS}), 3)]
        try:
            command = read(" ".join([*flags, "--never_heard_of 1"]))
        except FreezeError as error:
            assert "--" in str(error)
        else:
            assert command.unknown == ["--never_heard_of"] and all(n > 0 for n in command.lengths.values())
