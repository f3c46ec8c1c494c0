"""axolotl, as of release 0.19."""

from typing import TYPE_CHECKING, Any

from ..job_data import ChatFormat, DataPlace, JobData, Kind
from .framework import (
    TEMPLATE_FILE,
    Framework,
    JobPart,
    Keys,
    RecipeFacts,
    Upcasts,
    only_entry,
    place_in,
    without_none,
)

if TYPE_CHECKING:
    from ..words import FlagReader, Flags

LIGER_PLUGIN = "axolotl.integrations.liger.LigerPlugin"
_LIGER = ("liger_fused_linear_cross_entropy", "liger_rms_norm", "liger_glu_activation")
# How it is to read a row, by the kind of data and whether that is made of messages.
_ROW_TYPES: dict[tuple[Kind, bool], Keys] = {
    (Kind.TEXT, False): {"type": "completion"},
    (Kind.CHATS, True): {"type": "chat_template"},
    (Kind.COMPLETIONS, True): {"type": "chat_template"},
    (Kind.COMPLETIONS, False): {
        "type": {
            "system_prompt": "",
            "field_instruction": "prompt",
            "field_output": "completion",
            "format": "{instruction}",
            "no_input_format": "{instruction}",
        }
    },
    (Kind.PAIRS, True): {"type": "chat_template.default", "field_messages": "prompt"},
    (Kind.PAIRS, False): {"type": {"field_prompt": "prompt", "field_chosen": "chosen", "field_rejected": "rejected"}},
}


class Axolotl(Framework):
    key = name = program = "axolotl"
    spellings = {
        "model": "base_model",
        "seq_len": "sequence_len",
        "dtype": None,  # it loads the one of its mixed precision
        "method": "adapter",
        "lora_rank": "lora_r",
        "lora_targets": "lora_target_modules",
        "bnb_4bit_use_double_quant": None,  # it is always on
        "bnb_4bit_quant_storage": None,  # it takes bf16
        "packing": "sample_packing",
        "use_liger_kernel": _LIGER[0],
        "per_device_train_batch_size": "micro_batch_size",
        "per_device_eval_batch_size": "eval_batch_size",
        "optim": "optimizer",
        "lr_scheduler_type": "lr_scheduler",
        "num_train_epochs": "num_epochs",
        "modules_to_save": "lora_modules_to_save",
        "target_parameters": "lora_target_parameters",
        "trainable_token_indices": "peft_trainable_token_indices",
        "eos_token": None,
    }
    methods = {
        "full": {"adapter": None, "load_in_4bit": False, "load_in_8bit": False},
        "lora": {"adapter": "lora", "load_in_4bit": False, "load_in_8bit": False},
        "qlora": {"adapter": "qlora", "load_in_4bit": True, "load_in_8bit": False},
    }
    all_linear = {"lora_target_linear": True}
    switches = {("use_liger_kernel", True): {"plugins": [LIGER_PLUGIN], **dict.fromkeys(_LIGER, True)}}
    takes_json = False
    lora_switch = "adapter"
    harmless = """auto_resume_from_checkpoints base_model_config chat_template chat_template_jinja chat_template_kwargs
        comet_api_key comet_project_name comet_workspace cosine_constant_lr_ratio cosine_min_lr_ratio cpo_alpha
        dataset_exact_deduplication dataset_keep_in_memory dataset_prepared_path dataset_processes
        default_system_message dpo_beta dpo_label_smoothing dpo_loss_type early_stopping_patience embedding_lr
        embedding_lr_scale eot_tokens eval_max_new_tokens eval_sample_packing eval_table_size
        evals_per_epoch excess_length_strategy fix_untrained_tokens fsdp_final_state_dict_type gc_steps
        hf_use_auth_token include_tkps kto_desirable_weight kto_undesirable_weight liger_glu_activation
        liger_layer_norm liger_rms_norm liger_rope lora_fan_in_fan_out lora_mlp_kernel lora_o_kernel lora_qkv_kernel
        loss_watchdog_patience loss_watchdog_threshold max_prompt_len min_sample_len mlflow_experiment_name
        mlflow_run_name mlflow_tracking_uri model_quantization_config model_quantization_config_kwargs num_epochs
        orpo_alpha pad_to_sequence_len peft_use_rslora pretraining_dataset processor_type revision_of_model rl_beta
        sample_packing_bin_size sample_packing_group_size save_first_step saves_per_epoch sdp_attention
        shuffle_merged_datasets special_tokens strict test_datasets tokenizer_config tokenizer_legacy tokenizer_type
        tokenizer_use_fast tokenizer_use_mistral_common train_on_inputs type_of_model use_comet use_mlflow
        use_tensorboard use_wandb val_set_size wandb_entity wandb_log_model wandb_mode wandb_name wandb_project
        wandb_run_id wandb_watch ddp eval_causal_lm_metrics is_falcon_derived_model is_llama_derived_model
        is_mistral_derived_model is_qwen_derived_model lr_quadratic_warmup shuffle_before_merging_datasets
        trackio_project_name trackio_run_name use_trackio"""
    harmless_when_off = """chunked_cross_entropy context_parallel_size cp_size cut_cross_entropy flex_attention gptq
        layer_offloading liger_cross_entropy lisa_n_layers lora_model_dir peft_layers_to_transform
        peft_trainable_token_indices peft_use_dora plugins qat quantize_moe_experts relora s2_attention
        sequence_parallel_degree tensor_parallel_size tiled_mlp tokens unfrozen_parameters xformers_attention"""

    defaults = {
        "seq_len": "512",
        "method": "full",
        "bf16": "true",
        "per_device_train_batch_size": "1",
        "bnb_4bit_use_double_quant": "true",
    }
    task_keys = ("rl",)
    data_keys = ("datasets", "pretraining_dataset", "dataset_prepared_path")
    held_out_keys = ("val_set_size", "test_datasets")
    template_keys = ("chat_template", "chat_template_jinja")
    epochs = 1
    evaluates_what_is_held_out = True

    new_job = {"num_epochs": 1}
    keys_by_kind = {Kind.PAIRS: {"rl": "dpo"}}

    def recognises(self, flags: "Flags") -> bool:
        # A script after alpaca-lora's has a --base_model and a --lora_r too, and needs no `adapter` to turn LoRA on.
        is_lora_script = "lora_r" in flags and not flags.keys() & {"sequence_len", "datasets"}
        return "adapter" in flags or ("base_model" in flags and not is_lora_script)

    def reads(self, name: str, values: list[str]) -> bool:
        return name == "batch_size" or (name, values) == ("plugins", [LIGER_PLUGIN])

    def trainer_arguments(self, given: "FlagReader") -> dict[str, Any]:
        return {"fsdp": "full_shard"} if "fsdp_config" in given and "fsdp" not in given else {}

    def samples_per_step(self, given: "FlagReader", gpus: int) -> int | None:
        return given.count("batch_size")

    def eval_batch_size(self, given: "FlagReader") -> int:
        return given.count("per_device_train_batch_size") or 1

    def dtypes(self, given: "FlagReader", method: str, attention: str | None) -> tuple[str | None, Upcasts]:
        casts_back = method == "lora" or attention not in (None, "sdpa", "eager")
        upcasts: Upcasts = "embeddings for a moment" if casts_back else "embeddings"
        if given.is_on("bf16") or given.is_on("bfloat16"):
            return "bfloat16", upcasts
        if given.is_on("fp16") or given.is_on("float16") or given.is_on("load_in_8bit"):
            return "float16", upcasts
        return "float32", upcasts

    def named_data(self, given: "FlagReader") -> DataPlace | None:
        return place_in(only_entry(given.words("datasets")))

    def command(self, job: str, task: str, gpus: int) -> str:
        return f"axolotl train {job}"

    def for_recipe(self, settings: dict[str, Any], recipe: RecipeFacts) -> dict[str, Any]:
        settings = settings | {"batch_size": None}  # which it refuses beside an accumulation
        if recipe.has_adapter and "lora_alpha" not in recipe.flags:  # it has no default
            settings.setdefault("lora_alpha", 2 * settings["lora_rank"])
        if settings["use_liger_kernel"] and recipe.flags.get("plugins", [LIGER_PLUGIN]) != [LIGER_PLUGIN]:
            del settings["use_liger_kernel"]  # it is on already, and our keys would replace the other plugins
        return settings

    def unpacking_keys(self, config_class: str) -> Keys:
        return {"model_quantization_config": config_class, "model_quantization_config_kwargs": {"dequantize": True}}

    def for_data(self, data: JobData, folder: str) -> JobPart:
        place = data.place
        split = place.split or "train"
        entry = without_none({"path": place.path, "ds_type": data.builder, "name": place.subset, "split": split})
        keys = {"datasets": [entry | dict(_ROW_TYPES[data.kind, data.is_chat])], "val_set_size": data.held_out or None}
        return JobPart(without_none(keys))

    def for_chats(self, chat: ChatFormat, model: str, folder: str) -> JobPart:
        if chat.new_template:
            keys = {"chat_template": "jinja", "chat_template_jinja": f"{folder}/{TEMPLATE_FILE}"}
            return JobPart(keys, {TEMPLATE_FILE: chat.new_template})
        if chat.has_new_tokens:
            return JobPart({"special_tokens": {"eos_token": chat.end_token}})
        return JobPart({"eot_tokens": [chat.end_token]} if chat.end_token else {})
