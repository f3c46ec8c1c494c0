"""The flags of Trainer and the frameworks: their spellings, and which of them a plan reads or can do without."""

from .frameworks import FRAMEWORKS

# Every name for the longest sequence. A command may have several.
LENGTHS = ("seq_len", "max_length", "max_seq_length", "model_max_length", "block_size", "cutoff_len", "sequence_len")

# Our name for a setting, and those of launchers, scripts and older releases. Each framework's module has the others.
_OTHER_SPELLINGS = {
    "method": ["train_type"],
    "use_peft": ["use_lora"],
    "bnb_4bit_use_double_quant": ["use_bnb_nested_quant", "double_quant"],
    "packing": ["padding_free", "neat_packing"],
    "gpus": ["num_processes"],
    "nproc_per_node": ["num_gpus"],
    "nnodes": ["num_machines", "num_nodes"],
    "use_liger_kernel": ["use_liger"],
}
RARE_SPELLINGS = {spelling for spellings in _OTHER_SPELLINGS.values() for spelling in spellings}
_ONLY_WRITTEN = ("eos_token", "target_parameters", "trainable_token_indices")


def _our_name_by_spelling() -> dict[str, str]:
    names = {spelling: name for name, spellings in _OTHER_SPELLINGS.items() for spelling in spellings}
    for framework in FRAMEWORKS.values():
        for name, spelling in framework.spellings.items():
            if spelling and name not in ("seq_len", *_ONLY_WRITTEN):
                names[spelling] = name
    return names


_OUR_NAME_BY_SPELLING = _our_name_by_spelling()
_WITH_ONE_SPELLING = """load_in_4bit load_in_8bit bnb_4bit_quant_storage chunked_loss padded flash_attention pure_bf16
    bfloat16 float16 lora_target_linear target_regex disable_gradient_checkpointing model_init_kwargs
    fsdp_version lora_dropout pad_to_multiple_of""".split()

# Every flag that `read_command` reads in any framework, beside Trainer's own.
NAMES = {*_OUR_NAME_BY_SPELLING, *_OUR_NAME_BY_SPELLING.values(), *_WITH_ONE_SPELLING, *LENGTHS}
NAMES |= {key for framework in FRAMEWORKS.values() for key in framework.task_keys}

# A script of the user's own may borrow any framework's flags, and a framework refuses the others' by itself.
HARMLESS = {key for framework in FRAMEWORKS.values() for key in framework.harmless.split()}
HARMLESS_WHEN_OFF = {key for framework in FRAMEWORKS.values() for key in framework.harmless_when_off.split()}


def our_name(spelling: str) -> str:
    """Return our name for a framework's flag: "lora_rank" for "lora_r". Any other name comes back unchanged."""
    return _OUR_NAME_BY_SPELLING.get(spelling, spelling)
