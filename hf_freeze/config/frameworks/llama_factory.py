"""LLaMA-Factory, as of release 0.9.5."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...findings import FreezeError
from ..job_data import ChatFormat, DataPlace, Example, JobData, Kind, Row
from ..parsing import positive_int
from .framework import Framework, FreezeMode, JobPart, Keys, RecipeFacts, Upcasts, without_none

if TYPE_CHECKING:
    from ..words import FlagReader, Flags

_DATA_INDEX = "dataset_info.json"
_FREEZE_KEYS = ("freeze_trainable_layers", "freeze_trainable_modules", "freeze_extra_modules")
_TAGS = {
    "role_tag": "role",
    "content_tag": "content",
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
}
_PLAIN_COLUMNS = {
    Kind.TEXT: {"prompt": "text"},
    Kind.COMPLETIONS: {"prompt": "prompt", "response": "completion"},
    Kind.PAIRS: {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected"},
}
# Its templates that make their end of a turn the model's end token.
_TEMPLATE_BY_END = {"<|im_end|>": "chatml", "<|eot_id|>": "llama3", "<end_of_turn>": "gemma"}


class LlamaFactory(Framework):
    key = program = "llamafactory"
    name = "LLaMA-Factory"
    spellings = {
        "model": "model_name_or_path",
        "seq_len": "cutoff_len",
        "dtype": None,  # it loads the files' own
        "method": "finetuning_type",
        "lora_targets": "lora_target",
        "bits": "quantization_bit",
        "quant_method": "quantization_method",
        "bnb_4bit_use_double_quant": "double_quantization",
        "bnb_4bit_quant_storage": None,  # it takes the model's dtype
        "attn_implementation": "flash_attn",
        "use_liger_kernel": "enable_liger_kernel",
        "modules_to_save": "additional_target",
        "target_parameters": None,
        "trainable_token_indices": None,
        "eos_token": None,
    }
    methods = {
        "full": {"finetuning_type": "full", "quantization_bit": None},
        "lora": {"finetuning_type": "lora", "quantization_bit": None},
        "qlora": {"finetuning_type": "lora", "quantization_bit": 4, "quantization_method": "bnb"},
    }
    all_linear = {"lora_target": "all"}
    joins_lists = True
    switches = {
        ("gradient_checkpointing", True): {"disable_gradient_checkpointing": False},
        ("gradient_checkpointing", False): {"disable_gradient_checkpointing": True, "gradient_checkpointing": False},
    }
    words = {
        ("attn_implementation", "eager"): "disabled",
        ("attn_implementation", "flash_attention_2"): "fa2",
        ("attn_implementation", "flash_attention_3"): "fa3",
    }
    takes_json = False
    takes_fsdp_flag = True
    harmless = """buffer_size compute_accuracy data_shared_file_system dataset dataset_dir default_system
        disable_shuffling dpo_label_smoothing early_stopping_steps enable_thinking eval_dataset eval_on_each_dataset
        freeze_multi_modal_projector freeze_vision_tower hf_hub_token ignore_pad_token_for_loss image_max_pixels
        image_min_pixels include_effective_tokens_per_second infer_dtype use_kv_cache
        interleave_probs kto_chosen_weight kto_rejected_weight
        loraplus_lr_embedding loraplus_lr_ratio low_cpu_mem_usage mask_history max_samples media_dir mix_strategy
        moe_aux_loss_coef ms_hub_token om_hub_token plot_loss pref_bco_weight pref_beta pref_ftx
        preprocessing_batch_size preserve_thinking print_param_status quantization_type rope_scaling simpo_gamma
        split_special_tokens swanlab_api_key swanlab_logdir swanlab_mode swanlab_project swanlab_run_name
        swanlab_workspace template tokenized_path tool_format train_on_prompt use_reentrant_gc use_swanlab val_size
        video_fps video_max_pixels video_maxlen video_min_pixels"""
    harmless_when_off = """adapter_name_or_path add_special_tokens add_tokens create_new_adapter fp8
        freeze_language_model mixture_of_depths pissa_init quantization_device_map ref_model resize_vocab reward_model
        shift_attn train_from_scratch upcast_layernorm upcast_lmhead_output use_adam_mini use_apollo use_badam
        use_dft_loss use_galore use_kt use_llama_pro use_mca use_muon use_unsloth use_unsloth_gc"""

    defaults = {"seq_len": "2048", "method": "lora", "bnb_4bit_use_double_quant": "true"}
    method_defaults = {"lora": {"lora_rank": "8", "lora_targets": "all"}}
    task_keys = ("stage", "pref_loss")
    data_keys = ("dataset", "dataset_dir", "tokenized_path", "max_samples", "eval_dataset", "mask_history")
    held_out_keys = ("val_size",)
    template_keys = ("template",)

    new_job = {"stage": "sft", "do_train": True, "num_train_epochs": 1, "lr_scheduler_type": "cosine"}
    keys_by_kind = {Kind.PAIRS: {"stage": "dpo"}, Kind.TEXT: {"stage": "pt"}}

    def recognises(self, flags: "Flags") -> bool:
        names = set(flags)
        if "finetuning_type" in names or len(names & {"stage", "template", "cutoff_len", "dataset_dir"}) > 1:
            return True
        return {"model_name_or_path", "dataset"} <= names and bool(names & {"template", "cutoff_len"})

    def reads(self, name: str, values: list[str]) -> bool:
        return name in _FREEZE_KEYS

    def trainer_arguments(self, given: "FlagReader") -> dict[str, Any]:
        turned_on = {
            "gradient_checkpointing": not given.is_on("disable_gradient_checkpointing"),
            "bf16": given.is_on("pure_bf16"),
        }
        return {name: True for name, is_on in turned_on.items() if is_on}

    def dtypes(self, given: "FlagReader", method: str, attention: str | None) -> tuple[str | None, Upcasts]:
        if given.is_on("pure_bf16"):
            return "auto", "nothing"
        if method == "full":
            return "float32", "everything"
        return "auto", "what trains" if "modules_to_save" in given and method == "lora" else "nothing"

    def task(self, given: "FlagReader") -> str:
        stage, loss = str(given.text("stage", default="sft")).lower(), given.text("pref_loss")
        return loss if stage == "dpo" and loss in ("orpo", "simpo") else stage

    def freeze_mode(self, given: "FlagReader", method: str) -> FreezeMode | None:
        if method != "freeze":
            return None
        written = str(given.text("freeze_trainable_layers", default="2"))
        layers = positive_int(written.removeprefix("-"), "--freeze_trainable_layers")
        modules = given.names("freeze_trainable_modules")
        return FreezeMode(
            layers=-layers if written.startswith("-") else layers,
            modules=() if "all" in modules else modules,
            extra_modules=given.names("freeze_extra_modules"),
            has_masters=not given.is_on("pure_bf16"),
        )

    def named_data(self, given: "FlagReader") -> DataPlace | None:
        names, folder = given.names("dataset"), str(given.text("dataset_dir", default="data"))
        if len(names) != 1:
            return None
        if folder == "ONLINE":
            return DataPlace(names[0])
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            entry = json.loads(Path(folder, _DATA_INDEX).read_bytes())[names[0]]
            path = entry.get("hf_hub_url") or os.path.join(folder, entry["file_name"])
            return DataPlace(str(path), entry.get("subset"), entry.get("split"))
        return None

    def command(self, job: str, task: str, gpus: int) -> str:
        return f"llamafactory-cli train {job}"

    def for_recipe(self, settings: dict[str, Any], recipe: RecipeFacts) -> dict[str, Any]:
        if recipe.has_adapter:
            return settings
        # Otherwise it casts every weight to fp32 on the GPU, before any is frozen.
        return settings | {"pure_bf16": settings["bf16"] and recipe.zero_stage < 3}

    def uses_template(self, kind: Kind, is_chat: bool) -> bool:
        return kind is not Kind.TEXT

    def row_of(self, example: Example) -> Row:
        if not example.is_chat:
            return example.as_row()
        if example.tools or any("tool_calls" in message for message in example.messages):
            raise FreezeError("a job for LLaMA-Factory would lose this chat's tools. Give --for another framework.")
        roles = [message["role"] for message in example.messages if message["role"] != "system"]
        if roles != ["user", "assistant"] * (len(roles) // 2):
            raise FreezeError(
                "LLaMA-Factory skips a chat in which the user and the assistant do not take turns. Mend the row, or "
                "give --for another framework."
            )
        if example.kind is Kind.PAIRS:
            return {"messages": example.prompt, "chosen": example.answer[-1], "rejected": example.rejected[-1]}
        return super().row_of(example)

    def for_data(self, data: JobData, folder: str) -> JobPart:
        place = data.place
        path = os.path.abspath(place.path) if data.builder or os.path.exists(place.path) else place.path
        entry: dict[str, Any] = {"file_name" if data.builder else "hf_hub_url": path}
        entry |= without_none({"subset": place.subset, "split": place.split})
        if data.is_chat:
            columns = ("messages", "chosen", "rejected") if data.kind is Kind.PAIRS else ("messages",)
            entry |= {"formatting": "sharegpt", "columns": {name: name for name in columns}, "tags": _TAGS}
        else:
            entry["columns"] = _PLAIN_COLUMNS[data.kind]
        if data.kind is Kind.PAIRS:
            entry["ranking"] = True
        keys = without_none({"dataset": "own", "dataset_dir": folder, "val_size": data.held_out or None})
        return JobPart(keys, {_DATA_INDEX: json.dumps({"own": entry}, indent=2) + "\n"})

    def for_chats(self, chat: ChatFormat, model: str, folder: str) -> JobPart:
        """With no `template`, it follows the tokenizer's. Its "default" needs no new tokens either, and is saved."""
        if chat.new_template:
            return JobPart({"template": "default"})
        name = _TEMPLATE_BY_END.get(chat.end_token or "", "default")
        return JobPart({"template": name} if chat.has_new_tokens else {})

    def for_answers_only(self, data: JobData, chat: ChatFormat) -> Keys | None:
        return {"mask_history": True} if data.is_chat and data.kind is Kind.COMPLETIONS else {}
