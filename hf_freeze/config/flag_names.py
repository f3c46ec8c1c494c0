"""The flags of TRL, LLaMA-Factory, ms-swift and axolotl: their spellings, and which of them affect memory."""

import re

# Every name for the longest sequence.
LENGTHS = ("seq_len", "max_length", "max_seq_length", "model_max_length", "block_size", "cutoff_len", "sequence_len")
ONLY_IN_TRL = {"dataset_text_field", "assistant_only_loss", "completion_only_loss"}

# Our name for a setting, and the frameworks' names for it.
_OTHER_SPELLINGS = {
    "model": ["model_name_or_path", "base_model"],
    "dtype": ["torch_dtype"],
    "method": ["finetuning_type", "train_type", "tuner_type", "adapter"],
    "use_peft": ["use_lora"],
    "lora_rank": ["lora_r"],
    "lora_targets": ["lora_target_modules", "lora_target", "target_modules"],
    "bits": ["quantization_bit", "quant_bits"],
    "quant_method": ["quantization_method"],
    "bnb_4bit_use_double_quant": ["use_bnb_nested_quant", "double_quantization", "double_quant"],
    "attn_implementation": ["attn_impl", "flash_attn"],
    "packing": ["padding_free", "sample_packing", "neat_packing"],
    "gpus": ["num_processes"],
    "nproc_per_node": ["num_gpus"],
    "nnodes": ["num_machines", "num_nodes"],
    "use_liger_kernel": ["enable_liger_kernel", "use_liger", "liger_fused_linear_cross_entropy"],
    "per_device_train_batch_size": ["micro_batch_size"],
    "optim": ["optimizer"],
    "lr_scheduler_type": ["lr_scheduler"],
}
_OUR_NAME_BY_SPELLING = {spelling: name for name, spellings in _OTHER_SPELLINGS.items() for spelling in spellings}
_WITH_ONE_SPELLING = """load_in_4bit load_in_8bit chunked_loss loss_type padded flash_attention pure_bf16
    lora_target_linear freeze_trainable_layers disable_gradient_checkpointing stage template model_init_kwargs
    fsdp_version""".split()

# Every flag that `read_command` understands, beside Trainer's own.
NAMES = {*_OTHER_SPELLINGS, *_OUR_NAME_BY_SPELLING, *_WITH_ONE_SPELLING, *LENGTHS, *ONLY_IN_TRL}

# Flags that change the memory of a run in ways that the planner does not model.
NOT_MODELLED = re.compile(
    r"""
      unsloth | cut_cross_entropy | ^use_kt$ | ^plugins$                  # other kernels
    | galore | apollo | badam | use_muon                                  # other optimizers
    | parallel | ^(tp|cp|sp)_size | device_map | activation_offload       # other ways to spread a model
    | use_dora | modules_to_save | additional_target                      # other choices of what trains
    | freeze_parameters | unfrozen_parameters
    | quantize_moe | ^gptq$                                               # other quantizers
    | ^(peft|quant|dist|model_quantization)_config$                       # nested configs that we do not read
    | rlhf_type | ^rl$ | teacher | reward_model | ref_model               # a second model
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
    | _(dir|path|file|token)$ | ^(model_revision|model_type|strict)$      # files
    | ^(wandb|swanlab|hub)_ | ^plot_loss$                                 # logs
    | _(epochs|steps|ratio|per_epoch)$ | ^(loss_watchdog|early_stopping)_ # the length of the run
    | _seed$ | ^lora_(alpha|dropout|task_type)$                           # the values that are learnt
    | ^bnb_4bit_(quant_type|compute_dtype)$
    | ^(master_addr|master_port|node_rank)$                               # how the ranks meet
    """,
    re.VERBOSE,
)


def our_name(spelling: str) -> str:
    """Return our name for a framework's flag: "lora_rank" for "lora_r". Any other name comes back unchanged."""
    return _OUR_NAME_BY_SPELLING.get(spelling, spelling)
