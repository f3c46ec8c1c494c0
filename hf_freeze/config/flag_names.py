"""The flags of TRL, LLaMA-Factory, ms-swift and axolotl: their spellings, and which of them affect memory."""

import re

from .frameworks import FRAMEWORKS, ONLY_IN_TRL
from .tasks import TASK_KEYS

# Every name for the longest sequence. A command may have several.
LENGTHS = ("seq_len", "max_length", "max_seq_length", "model_max_length", "block_size", "cutoff_len", "sequence_len")

# Our name for a setting, and those of launchers, scripts and older releases. `frameworks.py` has the others.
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
_ONLY_NAMED_IN_ADVICE = ("num_train_epochs", "modules_to_save")


def _our_name_by_spelling() -> dict[str, str]:
    names = {spelling: name for name, spellings in _OTHER_SPELLINGS.items() for spelling in spellings}
    for framework in FRAMEWORKS.values():
        for name, spelling in framework.spellings.items():
            if spelling and name not in ("seq_len", *_ONLY_NAMED_IN_ADVICE):
                names[spelling] = name
    return names


_OUR_NAME_BY_SPELLING = _our_name_by_spelling()
_WITH_ONE_SPELLING = """load_in_4bit load_in_8bit chunked_loss padded flash_attention pure_bf16 bfloat16 float16
    lora_target_linear target_regex freeze_trainable_layers disable_gradient_checkpointing template model_init_kwargs
    fsdp_version""".split()

# Every flag that `read_command` understands, beside Trainer's own.
NAMES = {*_OUR_NAME_BY_SPELLING, *_OUR_NAME_BY_SPELLING.values(), *_WITH_ONE_SPELLING}
NAMES |= {*LENGTHS, *ONLY_IN_TRL, *TASK_KEYS}

# Flags that change the memory of a run in ways that the planner does not model.
NOT_MODELLED = re.compile(
    r"""
      unsloth | cut_cross_entropy | ^use_kt$ | ^plugins$                  # other kernels
    | galore | apollo | badam | use_muon                                  # other optimizers
    | parallel | ^(tp|cp|sp)_size | device_map | activation_offload       # other ways to spread a model
    | use_dora | modules_to_save | additional_target                      # other choices of what trains
    | freeze_parameters | unfrozen_parameters | target_parameters
    | quantize_moe | ^gptq$                                               # other quantizers
    | ^(peft|quant|dist)_config$                                          # nested configs that we do not read
    | teacher | reward_model | ^ref_model                                 # a model of another size
    | auto_find_batch_size
    """,
    re.VERBOSE,
)

# Flags of the frameworks that change neither memory nor any lint rule.
WITHOUT_BEARING = re.compile(
    r"""
      dataset | ^data_ | ^tokenizer_ | _(template|workers|num_proc)$      # the data
    | ^(max_samples|val_size|val_set_size|system|overwrite_cache|special_tokens|eot_tokens)$
    | ^(train_on_inputs|group_by_length|eval_sample_packing)$
    | _(dir|path|file|token)$ | ^(model_revision|model_type|strict|use_hf)$  # files
    | ^(wandb|swanlab|hub)_ | ^plot_loss$                                 # logs
    | _(epochs|steps|ratio|per_epoch)$ | ^(loss_watchdog|early_stopping)_ # the length of the run
    | _seed$ | ^lora_(alpha|dropout|task_type)$                           # the values that are learnt
    | ^bnb_4bit_(quant_type|compute_dtype)$ | ^pref_beta$ | ^trust_remote_code$
    | ^liger_(rms_norm|glu_activation|rope)$                              # taken to go with Liger's loss
    | ^model_quantization_config                                          # how axolotl unpacks a checkpoint
    | ^(master_addr|master_port|node_rank)$                               # how the ranks meet
    """,
    re.VERBOSE,
)


def our_name(spelling: str) -> str:
    """Return our name for a framework's flag: "lora_rank" for "lora_r". Any other name comes back unchanged."""
    return _OUR_NAME_BY_SPELLING.get(spelling, spelling)
