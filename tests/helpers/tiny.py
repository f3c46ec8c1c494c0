"""Tiny random models, data, and plain reference runs."""

import os
import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from accelerate.state import AcceleratorState
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from hf_freeze import FreezeWarning

ROOT = Path(__file__).resolve().parents[2]
V5 = not transformers.__version__.startswith("4.")
GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
VOCAB = 96
SIZES = dict(
    vocab_size=VOCAB,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
# What some model types need besides SIZES, to be tiny and free of dropout.
EXTRAS = {
    "mixtral": dict(num_local_experts=4),
    "qwen2_moe": dict(
        num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, shared_expert_intermediate_size=16
    ),
    "qwen3_moe": dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, head_dim=8),
    "olmoe": dict(num_experts=4, num_experts_per_tok=2),
    "qwen3": dict(head_dim=8),
    "gemma2": dict(head_dim=8),
    "gpt2": dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0),
    "opt": dict(ffn_dim=48, word_embed_proj_dim=16, dropout=0.0),
    "mamba": dict(state_size=4, intermediate_size=64),
    "jamba": dict(num_experts=4, attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False, mamba_d_state=4),
}

if GPU:
    torch.use_deterministic_algorithms(True)  # runs are compared bit for bit


def config(kind="llama", **changes):
    """The config of a tiny model of this model type."""
    return AutoConfig.for_model(kind, **{**SIZES, **EXTRAS.get(kind, {}), **changes})


def model(kind="llama", seed=0, **changes):
    """A tiny causal language model with seeded weights. The global random state is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return with_one_kernel(AutoModelForCausalLM.from_config(config(kind, **changes)))


def with_one_kernel(subject):
    """On CUDA, make fused experts use the same kernel in every pass, so that runs compare bit for bit."""
    # By default a pass with no graph, such as a reentrant checkpoint's first, has another kernel for a few tokens.
    if GPU and V5 and any(name.endswith("experts.down_proj") for name, _ in subject.named_parameters()):
        subject.set_experts_implementation("grouped_mm")
    return subject


def with_lora(base, targets=("q_proj", "v_proj"), **settings):
    """Wrap a model in seeded LoRA adapters of rank 4. They start random, so that they change its output."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    return get_peft_model(base, LoraConfig(r=4, target_modules=list(targets), init_lora_weights=False, **settings))


def samples(count=16, length=10, seed=0):
    """Seeded random samples of one length, with labels and no special tokens."""
    ids = torch.randint(3, VOCAB - 2, (count, length), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in ids]


def arguments(folder="out", kind=TrainingArguments, **changes):
    """Quiet TrainingArguments for three steps, which log every loss and save nothing."""
    if "RANK" not in os.environ:
        # Forget what the last Trainer in this process has left in accelerate's global state.
        AcceleratorState._reset_state(reset_partial_state=True)
        for name in ("ACCELERATE_MIXED_PRECISION", "ACCELERATE_USE_CPU"):
            os.environ.pop(name, None)
    settings = dict(
        max_steps=3,
        per_device_train_batch_size=2,
        learning_rate=1e-2,
        weight_decay=0.1,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=not GPU,
        dataloader_pin_memory=False,
    )
    return kind(output_dir=str(folder), **{**settings, **changes})


def checkpointing(mode):
    """The TrainingArguments keywords for gradient checkpointing, under the names that this transformers has.

    `mode` is "off", "default" (transformers chooses), "reentrant", or any other word for non-reentrant.
    """
    if mode == "off":
        return {}
    name = "gradient_checkpointing"
    if hasattr(TrainingArguments, "activation_checkpointing"):
        name = "activation_checkpointing"
    options = None
    if mode != "default":
        options = {"use_reentrant": mode == "reentrant"}
    return {name: True, f"{name}_kwargs": options}


def without_kv_cache(subject, changes):
    """Switch the model's KV cache off, since on some processors it changes attention's last bits. Return the model.

    `changes` are the run's TrainingArguments keywords.
    """
    if V5 or changes.get("gradient_checkpointing"):  # both switch it off by themselves
        return subject
    for module in subject.modules():
        module_config = getattr(module, "config", None)
        if getattr(module_config, "use_cache", False):
            module_config.use_cache = False
    return subject


def trainer(subject, *callbacks, data=None, eval_data=None, collator=None, kind=Trainer, kv_cache=False, **changes):
    """A Trainer of class `kind` for the model. `changes` go to `arguments`."""
    if not kv_cache:
        without_kv_cache(subject, changes)
    return kind(
        subject,
        arguments(**changes),
        data_collator=collator,
        train_dataset=samples() if data is None else data,
        eval_dataset=eval_data,
        callbacks=list(callbacks),
    )


def train(subject, *callbacks, resume=None, **changes):
    """Train the model with `trainer`, and return the Trainer."""
    run = trainer(subject, *callbacks, **changes)
    run.train(resume_from_checkpoint=resume)
    return run


def by_hand(subject, *prefixes):
    """Freeze parts of a model with plain `requires_grad_(False)`, as the reference for hf_freeze. Return the model.

    Each of `prefixes` matches whole parts anywhere in a weight's name: "layers.1" matches "model.layers.1.mlp...",
    but not "model.layers.10.mlp...".
    """
    for prefix in prefixes:
        chosen = [weight for name, weight in subject.named_parameters() if f".{prefix}." in f".{name}."]
        assert chosen, prefix
        for weight in chosen:
            weight.requires_grad_(False)
    return subject


def llama_prefix(n=2):
    """The names, for `by_hand`, of a Llama's embeddings and first `n` layers."""
    return ("embed_tokens", *(f"layers.{index}" for index in range(n)))


def losses(run, key="loss"):
    """The values that a Trainer has logged under `key`."""
    return [entry[key] for entry in run.state.log_history if key in entry]


def weights(subject):
    """CPU copies of a model's weights, by their names without torch.compile's prefix."""
    copies = {}
    for name, weight in subject.named_parameters():
        copies[name.replace("_orig_mod.", "")] = weight.detach().to("cpu", copy=True)
    return copies


def assert_same_weights(actual, expected, tolerance=0.0):
    """Assert that two models, or two results of `weights`, are equal within an absolute tolerance."""
    if isinstance(actual, torch.nn.Module):
        actual = weights(actual)
    if isinstance(expected, torch.nn.Module):
        expected = weights(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def assert_same_run(actual, expected, tolerance=0.0):
    """Assert that two Trainers logged the same losses and ended with the same weights."""
    assert losses(actual)
    loss_tolerance = max(tolerance, 1.1e-4) if tolerance else 0.0  # Trainer may round a logged loss to four places
    torch.testing.assert_close(losses(actual), losses(expected), rtol=0, atol=loss_tolerance)
    assert_same_weights(actual.model, expected.model, tolerance)


def codes(findings):
    """The set of the findings' codes."""
    return {finding.code for finding in findings}


@contextmanager
def warned():
    """Yields a list that holds the text of each FreezeWarning once the block ends."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(warning.message) for warning in caught if warning.category is FreezeWarning]


def on(event, action, step=None):
    """A TrainerCallback whose `on_<event>` calls `action` with Trainer's arguments as keywords.

    With `step`, it does so only at that global step.
    """

    def handler(self, args, state, control, **passed):
        if step is None or state.global_step == step:
            action(args=args, state=state, control=control, **passed)

    return type(f"On_{event}", (TrainerCallback,), {f"on_{event}": handler})()


def command(*words, program=("-m", "hf_freeze"), timeout=300, **settings):
    """Run `hf-freeze`, or Python with the arguments in `program`, in a child process, and capture its output.

    `words` are the command's arguments, and `settings` go to `subprocess.run`.
    """
    line = [sys.executable, *program, *map(str, words)]
    return subprocess.run(line, capture_output=True, text=True, timeout=timeout, **settings)


def byte_tokenizer():
    """A real fast tokenizer with one token for each character, which needs no download."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    letters = ["<pad>", "<s>", "</s>", *map(chr, range(32, 32 + VOCAB - 5))]
    vocabulary = {letter: index for index, letter in enumerate(letters)}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token=" "))
    backend.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        model_input_names=["input_ids", "attention_mask"],
    )


def saved_model(folder="base", kind="llama", **changes):
    """Save a tiny model and its tokenizer, and return the folder's absolute path."""
    model(kind, **changes).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return Path(folder).resolve()


def from_hub(name):
    """Download a model and return its folder, or skip the test if that fails."""
    import pytest
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name, allow_patterns=["config.json", "tokenizer*.json", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
