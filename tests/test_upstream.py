"""Each private name and each upstream fact that the package relies on, so that a move fails by name."""

import dataclasses
import importlib
import inspect

import pytest
import torch
from transformers import Trainer, TrainingArguments

from helpers import tiny
from hf_freeze.config import keys
from hf_freeze.config.trainer_arguments import DEFAULTS
from hf_freeze.trainer.internals import STEPS

NAMES = [
    *(f"transformers.trainer:Trainer.{method}" for method in (*STEPS.values(), "_get_output_dir")),
    "transformers.trainer:" + ("rotate_checkpoints" if tiny.V5 else "Trainer._rotate_checkpoints"),
    "transformers.trainer:Trainer.add_callback",
    "transformers.trainer:deepspeed_load_checkpoint",
    "transformers.integrations.deepspeed:_hf_deepspeed_config_weak_ref",
    "transformers:PreTrainedModel._from_config",
    "transformers:PreTrainedModel._upload_modified_files",
    "transformers:PreTrainedModel._hf_peft_config_loaded",
    "transformers:PreTrainedModel._no_split_modules",
    "transformers:PreTrainedModel._keys_to_ignore_on_save",
    "transformers:LlamaConfig._attn_implementation",
    "transformers:AutoModel._model_mapping",
    *(
        [
            "transformers:GenerationConfig._get_default_generation_params",
            "transformers.modeling_utils:convert_and_load_state_dict_in_model",
            "transformers.modeling_utils:get_hf_quantizer",
            "transformers.core_model_loading:revert_weight_conversion",
            "transformers.core_model_loading:spawn_materialize",
            "transformers.core_model_loading:WeightConverter.collected_tensors",
            "transformers.core_model_loading:WeightRenaming.quantization_operation",
            "transformers.core_model_loading:rename_source_key",
            "transformers.conversion_mapping:get_model_conversion_mapping",
        ]
        if tiny.V5
        else [
            f"transformers:PreTrainedModel.{name}"
            for name in ("_checkpoint_conversion_mapping", "_fix_state_dict_key_on_load")
        ]
    ),
    "torch.nn:Module._compiled_call_impl",
    "torch.nn:Module._call_impl",
    "torch:Tensor._version",
    "torch:Tensor._backward_hooks",
    "torch:Tensor._post_accumulate_grad_hooks",
    "torch:_neg_view",
    "torch.amp:GradScaler._unscale_grads_",
    "torch:_C.TensorBase.data",
    "torch:_C.DispatchKey.Negative",
    "torch.utils._python_dispatch:TorchDispatchMode",
    *(f"torch.nn.modules.module:_global_{way}{when}_hooks" for way in ("forward", "backward") for when in ("", "_pre")),
    "torch._C:_functions.DivBackward0._saved_other",
    "torch:_C.DisableTorchFunctionSubclass",
    "torch:_C._current_graph_task_id",
    "torch.autograd:Variable._execution_engine.queue_callback",
    "torch.nn:Module._apply",
    "transformers.modeling_utils:safe_save_file",
    "torch.distributed:Reducer.prepare_for_backward",
    "torch.distributed:Reducer._get_zeros_like_grad_buckets",
    "torch.distributed.fsdp:FullyShardedDataParallel._flat_param",
    "deepspeed:DeepSpeedEngine._zero3_consolidated_16bit_state_dict",
    "deepspeed:DeepSpeedEngine.module_state_dict",
    "deepspeed:DeepSpeedEngine._save_checkpoint",
    "torch.distributed.checkpoint.state_dict:_init_optim_state",
    "peft.peft_model:get_peft_model_state_dict",
    "pickle:_Unpickler",
]


@pytest.mark.parametrize("name", NAMES)
def test_name_is_still_there(name):
    module, _, path = name.partition(":")
    found = importlib.import_module(module)
    for attribute in path.split("."):
        assert hasattr(found, attribute)
        found = getattr(found, attribute)


@pytest.mark.parametrize("attribute", ["_gradient_checkpointing_func", "_forward_hooks", "_parameters"])
def test_a_layer_still_has(attribute):
    subject = tiny.model()
    subject.gradient_checkpointing_enable()
    assert attribute in vars(subject.model.layers[0])


def test_deepspeed_still_knows_a_leaf_by_the_attribute_that_we_set():
    from deepspeed.utils import z3_leaf_module

    from hf_freeze.engines.deepspeed import mark_zero3_leaves

    mark_zero3_leaves([block := torch.nn.Linear(1, 1)])
    assert z3_leaf_module(block)


def test_a_trainer_still_has_created_lr_scheduler_and_takes_resume_first():
    assert tiny.trainer(tiny.model())._created_lr_scheduler is False
    assert list(inspect.signature(Trainer.train).parameters)[1] == "resume_from_checkpoint"


def test_trainers_defaults_are_those_that_we_assume():
    for field in dataclasses.fields(TrainingArguments):
        if field.name in DEFAULTS:
            assert (getattr(field.default, "value", field.default) or None) == (DEFAULTS[field.name] or None), (
                field.name
            )


def test_the_toy_freeze_still_fails_in_the_ways_that_we_mend():
    subject = tiny.by_hand(tiny.model(), *tiny.llama_prefix()).train()
    subject.gradient_checkpointing_enable()
    crossed = []
    subject.model.layers[0].register_forward_hook(lambda _m, _i, output: crossed.append(output.requires_grad))
    ids = torch.tensor([[3, 4, 5]])
    subject(ids, labels=ids).loss.backward()
    assert any(crossed) if tiny.V5 else subject.model.layers[3].mlp.up_proj.weight.grad is None


def test_every_key_that_deepspeed_or_accelerate_reads_is_in_our_lists():
    from accelerate.commands.config.config_args import ClusterConfig
    from deepspeed.runtime import precision_config
    from deepspeed.runtime.zero import config, offload_config

    for block, model in [
        ("zero_optimization", config.DeepSpeedZeroConfig),
        ("zero_optimization.offload_param", offload_config.DeepSpeedZeroOffloadParamConfig),
        ("zero_optimization.offload_optimizer", offload_config.DeepSpeedZeroOffloadOptimizerConfig),
        ("fp16", precision_config.DeepSpeedFP16Config),
        ("bf16", precision_config.DeepSpeedBF16Config),
    ]:
        real = {name for key, field in model.model_fields.items() for name in (key, field.alias) if name}
        assert real and real - set(keys.DEEPSPEED[block]) == set(), block
        assert list(keys.misspelt(dict.fromkeys(real), keys.DEEPSPEED[block])) == []
    real = dict.fromkeys(field.name for field in dataclasses.fields(ClusterConfig))
    assert real and real.keys() - set(keys.ACCELERATE[""]) == set()
    assert list(keys.misspelt(real, keys.ACCELERATE[""])) == []


def test_the_facts_behind_the_deepspeed_rules():
    from deepspeed.runtime import config
    from deepspeed.runtime.lr_schedules import WarmupLR
    from deepspeed.runtime.zero.config import get_zero_config

    assert get_zero_config({"zero_optimisation": {"stage": 3}}).stage == 0
    assert get_zero_config({"zero_optimization": {"stage": 2, "cpu_offload": True}}).offload_optimizer.device == "cpu"
    assert config.get_gradient_clipping({}) == 1.0
    scheduler = WarmupLR(torch.optim.SGD([torch.zeros(1)], lr=1), warmup_max_lr=0.5, warmup_num_steps=3)
    assert [scheduler.step(step) or scheduler.get_lr() for step in (3, 10_000)] == [[0.5], [0.5]]
