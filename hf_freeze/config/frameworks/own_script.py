"""A script of the user's own. It has the keys of transformers' run_clm.py, and TRL's for what that lacks."""

from typing import TYPE_CHECKING

from ...findings import FreezeError
from ..job_data import ChatFormat, DataPlace, Example, JobData, Kind, Row
from . import trl
from .framework import TEMPLATE_FILE, Framework, JobPart, Keys, without_none

if TYPE_CHECKING:
    from ..words import FlagReader, Flags

# Of Trainer's arguments, in transformers 4.57 and 5.27.
_TRAINERS_HARMLESS = """accelerator_config average_tokens_across_devices batch_eval_metrics data_seed
    dataloader_drop_last dataloader_in_order dataloader_multiprocessing_context dataloader_num_workers
    dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor ddp_backend ddp_broadcast_buffers
    ddp_bucket_cap_mb ddp_find_unused_parameters ddp_static_graph ddp_timeout debug disable_tqdm do_eval do_predict
    do_train enable_jit_checkpoint eval_accumulation_steps eval_delay eval_do_concat_batches eval_on_start eval_steps
    eval_strategy eval_use_gather_object evaluation_strategy full_determinism generation_config generation_max_length
    generation_num_beams greater_is_better group_by_length hub_always_push hub_model_id hub_private_repo hub_revision
    hub_strategy hub_token ignore_data_skip include_for_metrics include_num_input_tokens_seen
    include_tokens_per_second label_names length_column_name load_best_model_at_end local_rank log_level
    log_level_replica log_on_each_node logging_dir logging_first_step logging_nan_inf_filter logging_steps
    logging_strategy lr_scheduler_kwargs metric_for_best_model neftune_noise_alpha num_train_epochs output_dir
    overwrite_output_dir prediction_loss_only project push_to_hub remove_unused_columns
    report_to restore_callback_states_from_checkpoint resume_from_checkpoint run_name save_on_each_node
    save_safetensors save_steps save_strategy save_total_limit seed skip_memory_metrics sortish_sampler tf32
    torch_empty_cache_steps trackio_bucket_id trackio_space_id trackio_static_space_id train_sampling_strategy
    warmup_ratio"""
_OF_SCRIPTS_AND_LAUNCHERS = """cache_dir config_file data_dir data_path dataset_config_name eval_data_path
    keep_linebreaks machine_rank main_process_ip main_process_port master_addr master_port max_eval_samples
    max_train_samples node_rank overwrite_cache preprocessing_num_workers token tokenizer_name train_file
    use_fast_tokenizer validation_file validation_split_percentage"""


class OwnScript(Framework):
    key = "trainer"
    name = "Trainer"
    spellings = {**trl.SPELLINGS, "seq_len": "block_size"}
    methods = trl.METHODS
    takes_fsdp_flag = True
    harmless = f"{_TRAINERS_HARMLESS} {_OF_SCRIPTS_AND_LAUNCHERS}"
    harmless_when_off = """auto_find_batch_size device_map label_smoothing_factor optim_target_modules
        parallelism_config predict_with_generate tp_size use_cache"""

    data_keys = ("dataset_name", "dataset_config_name", "train_file", "max_train_samples")
    held_out_keys = ("validation_split_percentage", "validation_file")
    template_keys = ("chat_template_path",)
    loads_onto_gpu = "never"

    new_job = {"do_train": True, "num_train_epochs": 1, "lr_scheduler_type": "cosine"}
    kind_for_sft = Kind.TEXT
    needs_own_script = True

    def recognises(self, flags: "Flags") -> bool:
        return True

    def named_data(self, given: "FlagReader") -> DataPlace | None:
        path = given.text("train_file") or given.text("dataset_name")
        return DataPlace(path, given.text("dataset_config_name")) if path else None

    def command(self, job: str, task: str, gpus: int) -> str:
        return f"train.py {job}" if gpus == 1 else f"torchrun --nproc-per-node {gpus} train.py {job}"

    def warm_up(self, share: float) -> Keys:
        return trl.warm_up_in_trainer(share)

    def row_of(self, example: Example) -> Row:
        if example.kind is Kind.PAIRS:
            raise FreezeError("A plain Trainer does not train on pairs. Give --for trl, or another framework.")
        return super().row_of(example)

    def can_read(self, split: str | None) -> bool:
        return split is None

    def for_data(self, data: JobData, folder: str) -> JobPart:
        keys = {
            "train_file" if data.builder else "dataset_name": data.place.path,
            "dataset_config_name": data.place.subset,
            "validation_split_percentage": round(100 * data.held_out, 4) or None,
        }
        return JobPart(without_none(keys))

    def for_chats(self, chat: ChatFormat, model: str, folder: str) -> JobPart:
        if not chat.new_template:
            return JobPart({})
        return JobPart({"chat_template_path": f"{folder}/{TEMPLATE_FILE}"}, {TEMPLATE_FILE: chat.new_template})
