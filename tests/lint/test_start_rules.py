"""Settings that would ruin a run are told before its first step, and the printed fix cures each."""

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer

from helpers import tiny
from helpers.alarms import alarms, told
from hf_freeze import FreezeTopN, LintConfig

SAVING = dict(save_strategy="steps", save_steps=1)


def make(subject, *callbacks, metrics=None, **changes):
    run = tiny.trainer(subject, *callbacks, **{"max_steps": 2, "eval_data": tiny.samples(2), **changes})
    run.compute_metrics = metrics and (lambda _: dict(metrics))
    return run


def best_by(metric, **changes):
    return dict(eval_strategy="steps", eval_steps=1, metric_for_best_model=metric, **SAVING, **changes)


# Each of these gives the arguments of a run with a fault. With `fix`, it is the same run after the printed advice.


def temperature_without_sampling(fix):
    subject = tiny.model()
    subject.generation_config.temperature = None if fix == "none" else 0.6
    subject.generation_config.do_sample = fix == "do_sample"
    return dict(subject=subject, **SAVING)


def metric_that_nothing_computes(fix):
    metrics = {"accuracy": 1.0} if fix == "compute it" else None
    return dict(subject=tiny.model(), metrics=metrics, **best_by("loss" if fix == "loss" else "accuracy"))


def loss_of_several_datasets(fix):
    datasets = {"news": tiny.samples(2), "code": tiny.samples(2)}
    return dict(subject=tiny.model(), eval_data=datasets, **best_by("news_loss" if fix else "loss"))


def highest_perplexity(fix):
    settings = best_by("perplexity", greater_is_better=False if fix else None)
    return dict(subject=tiny.model(), metrics={"perplexity": 9.0}, **settings)


def lowest_accuracy(fix):
    return dict(subject=tiny.model(), metrics={"accuracy": 1.0}, **best_by("accuracy", greater_is_better=bool(fix)))


def warmup_beyond_the_end(fix):
    return dict(subject=tiny.model(), warmup_steps=0 if fix else 100)


def misspelt_target(fix):
    return dict(subject=tiny.with_lora(tiny.model(), ["q_proj", "o_proj" if fix else "out_proj"]))


def fused_experts_missed(fix):
    experts = dict(target_parameters=["experts.gate_up_proj", "experts.down_proj"]) if fix == "parameters" else {}
    base = tiny.model("gpt_oss", num_local_experts=4, head_dim=8, layer_types=["full_attention"] * 4)
    return dict(subject=tiny.with_lora(base, ["q_proj"] if fix else ["q_proj", "gate_proj", "down_proj"], **experts))


def hybrid_with_few_adapters(fix):
    choice = dict(layers_to_transform=[1]) if fix == "chosen" else {}
    base = tiny.model("lfm2", full_attn_idxs=[1])
    return dict(subject=tiny.with_lora(base, ["q_proj", "in_proj"] if fix == "more" else ["q_proj"], **choice))


def best_is_never_saved(fix):
    settings = best_by("loss", load_best_model_at_end=True)
    return dict(subject=tiny.model(), **settings | dict(save_steps=1 if fix else 500))


def adapter_for_inference(fix):
    from peft import PeftModel

    tiny.with_lora(tiny.model()).save_pretrained("adapter")
    return dict(subject=PeftModel.from_pretrained(tiny.model(), "adapter", is_trainable=bool(fix)))


# A fault, its code, whether it stops the run, and the ways to follow its fix.
FAULTS = [
    (temperature_without_sampling, "generation-config", True, ["do_sample", "none"]),
    (metric_that_nothing_computes, "missing-metric", True, ["compute it", "loss"]),
    (loss_of_several_datasets, "missing-metric", True, [True]),
    (highest_perplexity, "best-model-reversed", False, [True]),
    (lowest_accuracy, "best-model-reversed", False, [True]),
    (warmup_beyond_the_end, "long-warmup", False, [True]),
    (misspelt_target, "lora-targets", False, [True]),
    (fused_experts_missed, "lora-targets", False, ["parameters", "attention alone"]),
    (hybrid_with_few_adapters, "lora-targets", False, ["more", "chosen"]),
    (best_is_never_saved, "best-model-unsaved", False, [True]),
    (adapter_for_inference, "adapter-frozen", True, [True]),
]


def checked(callbacks, subject, **settings):
    return make(subject, *callbacks, **settings)


@pytest.mark.parametrize(("fault", "code", "stops", "fixes"), FAULTS, ids=[case[0].__name__ for case in FAULTS])
def test_a_fault_is_told_before_the_first_step_and_its_fix_cures_it(fault, code, stops, fixes):
    run = checked([LintConfig()], **fault(None))
    assert alarms(run.train) == {code} and run.state.global_step == (0 if stops else 2)
    for fix in fixes:
        run = checked([FreezeTopN(0)], **fault(fix))
        assert not told(run.train) and run.state.global_step == 2

    ignoring = checked([LintConfig(ignore=[code])], **fault(None))
    if stops:  # only where the run would have failed by itself
        with pytest.raises((ValueError, KeyError, RuntimeError), match="GenerationConfig|metric_for_best|require grad"):
            ignoring.train()
    else:
        assert not told(ignoring.train)


def test_freezing_an_adapter_that_was_loaded_for_inference_names_the_cause():
    (error,) = told(lambda: checked([FreezeTopN(0)], **adapter_for_inference(None)).train())
    assert "is_trainable=True" in error and "fewer" not in error


@pytest.mark.parametrize("mode", ["off", "default"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_a_run_is_stopped_just_where_shared_keys_would_be_lost(mode, use_cache):
    sizes = dict(head_dim=8, hidden_size_per_layer_input=4, vocab_size_per_layer_input=tiny.VOCAB, laurel_rank=4)
    sizes |= dict(intermediate_size=[48] * 4, activation_sparsity_pattern=[0.0] * 4, layer_types=["full_attention"] * 4)
    subject = tiny.model("gemma3n_text", num_kv_shared_layers=2, use_cache=use_cache, **sizes).to(tiny.DEVICE)
    ids = tiny.samples()[0]["input_ids"][None].to(tiny.DEVICE)
    served = subject.eval()(ids, use_cache=True).logits
    run = make(subject, LintConfig(), kv_cache=True, learning_rate=0.0, **tiny.checkpointing(mode))
    is_stopped = "error [shared-keys]" in str(told(run.train))
    if mode != "off":
        subject.gradient_checkpointing_enable()
    assert is_stopped != torch.allclose(subject.train()(ids).logits, served, atol=1e-5)


def test_a_generation_config_stops_no_run_that_will_not_save_it():
    run = make(temperature_without_sampling(None)["subject"], LintConfig())
    assert alarms(run.train) == {"generation-config"} and run.state.global_step == 2
    assert not told(make(tiny.with_lora(temperature_without_sampling(None)["subject"]), LintConfig(), **SAVING).train)


def test_a_missing_metric_stops_no_run_that_never_evaluates():
    run = make(tiny.model(), LintConfig(), **best_by("accuracy", eval_delay=100))
    assert alarms(run.train) == {"missing-metric"} and run.state.global_step == 2


def test_a_metric_from_a_subclass_or_a_callback_is_not_missed():
    class Scoring(Trainer):
        def evaluate(self, *args, **kwargs):
            return {**super().evaluate(*args, **kwargs), "eval_accuracy": 1.0}

    scoring = tiny.on("evaluate", lambda metrics, **_: metrics.update(eval_accuracy=1.0))
    assert not told(make(tiny.model(), LintConfig(), kind=Scoring, **best_by("accuracy")).train)
    assert not told(make(tiny.model(), LintConfig(), scoring, **best_by("accuracy")).train)


@pytest.mark.parametrize("metric", ["neg_perplexity", "score", "accuracy_minus_loss", "f1"])
def test_a_metric_whose_direction_is_unknown_or_right_is_left_alone(metric):
    assert not told(
        make(tiny.model(), LintConfig(), metrics={metric: 1}, **best_by(metric, greater_is_better=True)).train
    )


@pytest.mark.parametrize("kind", ["llama", "mixtral", "qwen2_moe"])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj"], r".*\.[qv]_proj"])
def test_usual_lora_targets_hear_nothing(kind, targets):
    from peft import LoraConfig, get_peft_model

    base = AutoModelForCausalLM.from_pretrained(tiny.saved_model(kind=kind))
    assert not told(make(get_peft_model(base, LoraConfig(target_modules=targets)), LintConfig(), max_steps=1).train)
