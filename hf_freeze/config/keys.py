"""The keys that DeepSpeed, FSDP and accelerate read. Tests hold these lists against the installed libraries."""

from collections.abc import Iterable, Iterator, Mapping

from ..text import nearest

MAX_KEYS_COMPARED = 200  # of one block, since looking for typos is slow


def _kind_by_key(**keys_by_kind: str) -> dict[str, str]:
    """Map each key to the kind of value that it takes, from a space-separated list of keys for each kind."""
    kinds = {}
    for kind, keys in keys_by_kind.items():
        for key in keys.split():
            kinds[key] = kind
    return kinds


# DeepSpeed takes these with or without the prefix "stage3_".
_STAGE3 = _kind_by_key(
    switch="gather_16bit_weights_on_model_save use_all_reduce_for_fetch_params allgather_sequential",
    count="""max_live_parameters max_reuse_distance model_persistence_threshold param_persistence_threshold
        prefetch_bucket_size""",
    integer="module_granularity_threshold",
)
# The blocks in which DeepSpeed refuses an unlisted key, or a value of the wrong kind.
# `lint/refusal_rules.py` defines the kinds.
STRICT: dict[str, dict[str, str]] = {
    "zero_optimization": _kind_by_key(
        switch="""allgather_partitions compute_grad_norm contiguous_gradients elastic_checkpoint enable_sanity_checks
            ignore_unused_parameters legacy_stage1 load_from_fp32_weights log_trace_cache_warnings reduce_scatter
            memory_efficient_linear override_module_apply parameter_alignment pipeline_loading_checkpoint
            retain_gpu_grad_partition_until_step round_robin_gradients save_muon_momentum_buffer_in_memory
            stage3_gather_fp16_weights_on_model_save use_multi_rank_bucket_allreduce zero_quantized_gradients
            zero_quantized_nontrainable_weights zero_quantized_weights""",
        switch_or_null="overlap_comm cpu_offload cpu_offload_param cpu_offload_use_pin_memory",
        count="allgather_bucket_size sub_group_size zero_hpz_partition_size",
        positive="reduce_bucket_size",
        any="stage offload_optimizer offload_param leaf_module reflow zenflow",
    )
    | _STAGE3
    | {f"stage3_{key}": kind for key, kind in _STAGE3.items()},
    "zero_optimization.offload_param": _kind_by_key(
        switch="pin_memory", count="buffer_count buffer_size max_in_cpu", path="nvme_path", any="device"
    ),
    "zero_optimization.offload_optimizer": _kind_by_key(
        switch="pin_memory pipeline_read pipeline_write fast_init super_offload",
        count="buffer_count",
        share="ratio cpuadam_cores_perc",
        path="nvme_path",
        any="device",
    ),
    "fp16": _kind_by_key(
        switch="enabled auto_cast consecutive_hysteresis fp16_master_weights_and_grads",
        integer="initial_scale_power loss_scale_window hysteresis min_loss_scale",
        scale="loss_scale",
    ),
    "bf16": _kind_by_key(
        switch="enabled immediate_grad_update check_grad_overflow bf16_master_weights_and_grads bf16_optimizer_states"
    ),
}
# DeepSpeed 0.20 refuses these.
REMOVED = """amp compression_training curriculum_learning eigenvalue elasticity graph_harvesting nebula
    progressive_layer_drop quantize_training sparse_attention sparse_gradients zero_optimization.mics_shard_size
    zero_optimization.mics_hierarchical_params_gather zero_optimization.zeropp_loco_param""".split()

# The known keys of each block, by its dotted path. "" is the top level.
DEEPSPEED: dict[str, list[str]] = {
    "": """activation_checkpointing aio amp autotuning bf16 bfloat16 checkpoint comms_logger communication_data_type
        compile compression_training comet csv_monitor curriculum_learning data_efficiency data_types
        dataloader_drop_last datastates disable_allgather disable_python_gc dump_state eigenvalue elasticity
        expert_parallel flops_profiler fp16 gradient_accumulation_steps gradient_allreduce_op gradient_clipping
        gradient_predivide_factor graph_harvesting hybrid_engine log_level managed_gradient_accumulation
        memory_breakdown nebula optimizer pipeline prescale_gradients progressive_layer_drop quantization scheduler
        seq_parallel_communication_data_type sequence_parallel_size sparse_attention sparse_gradients steps_per_print
        tensor_parallel tensorboard timers torch_autocast train_batch_size train_micro_batch_size_per_gpu
        use_data_before_expert_parallelism wall_clock_breakdown wandb weight_quantization
        zero_allow_untested_optimizer zero_force_ds_cpu_optimizer zero_optimization""".split(),
    **{block: list(kinds) for block, kinds in STRICT.items()},
    "optimizer": ["type", "params", "legacy_fusion"],
    "scheduler": ["type", "params"],
    "scheduler.params": """warmup_min_lr warmup_max_lr warmup_num_steps warmup_type total_num_steps warmup_min_ratio
        cos_min_ratio last_batch_iteration total_steps total_iters""".split(),
}

# Without the prefix "fsdp_" that accelerate gives them.
FSDP = """activation_checkpointing activation_checkpointing_offload auto_wrap_policy backward_prefetch cpu_offload
    cpu_ram_efficient_loading forward_prefetch ignored_modules limit_all_gathers min_num_params offload_params
    reshard_after_forward sharding_strategy state_dict_type sync_module_states transformer_layer_cls_to_wrap
    use_orig_params version xla xla_fsdp_grad_ckpt xla_fsdp_settings xla_fsdp_v2""".split()

# accelerate refuses these in a deepspeed_config block that also names a deepspeed_config_file.
REFUSED_BESIDE_A_FILE = """gradient_accumulation_steps gradient_clipping zero_stage zero3_save_16bit_model
    offload_optimizer_device offload_optimizer_nvme_path offload_param_device offload_param_nvme_path""".split()
# accelerate's name for a setting, and DeepSpeed's.
ACCELERATE_TO_DEEPSPEED = {
    "zero_stage": "zero_optimization.stage",
    "offload_optimizer_device": "zero_optimization.offload_optimizer.device",
    "offload_param_device": "zero_optimization.offload_param.device",
    "zero3_save_16bit_model": "zero_optimization.stage3_gather_16bit_weights_on_model_save",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "gradient_clipping",
}
ACCELERATE: dict[str, list[str]] = {
    "": """compute_environment debug deepspeed_config distributed_type downcast_bf16 dynamo_config enable_cpu_affinity
        fp8_config fsdp_config gpu_ids ipex_config machine_rank main_process_ip main_process_port
        main_training_function megatron_lm_config mixed_precision mpirun_config num_machines num_processes
        parallelism_config rdzv_backend same_network tpu_config tpu_env tpu_name tpu_use_cluster tpu_use_sudo tpu_vm
        tpu_zone use_cpu command_file commands""".split(),
    "deepspeed_config": [
        *ACCELERATE_TO_DEEPSPEED,
        *"""deepspeed_config_file deepspeed_exclusion_filter deepspeed_hostfile deepspeed_inclusion_filter
        deepspeed_moe_layer_cls_names deepspeed_multinode_launcher offload_optimizer_nvme_path
        offload_param_nvme_path zero3_init_flag""".split(),
    ],
    "fsdp_config": [f"fsdp_{key}" for key in FSDP],
}


def closest_key(key: object, known: Iterable[str]) -> str | None:
    """Return the known key that equals `key` or is spelt most like it, or None if none is close.

    A key that is close to none is not taken for a typo, since it may belong to a newer release of the library.
    """
    matches = nearest(str(key).lower(), known, limit=1, cutoff=0.8)
    return matches[0] if matches else None


def misspelt(block: object, known: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each key of a block that is a typo, with the known key that was meant."""
    if not isinstance(block, Mapping):
        return
    for key in list(block)[:MAX_KEYS_COMPARED]:
        if key in known:
            continue
        intended = closest_key(key, known)
        if intended:
            yield str(key), intended
