"""One fine-tune of quality.py, which gives each a process of its own."""

import json
import math
import random
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from hf_freeze import FreezeTopN
from hf_freeze.config.options import FreezeOptions
from hf_freeze.freezing.selection import Selector, select
from hf_freeze.text import spans
from live_bytes import allocations

GPU = torch.cuda.is_available()
FAST_BF16 = GPU or torch.cpu._is_avx512_bf16_supported()  # other processors take three times as long as in fp32
BATCH_SIZE, VALIDATION_SAMPLES, TEST_SAMPLES = 4, 24, 64
LONGEST_ANSWERED, TEXT_BLOCK = 320, 176


@dataclass(frozen=True)
class Job:
    model: str
    task: str
    files: list[str]
    tokens: int
    n: int = 0
    train_every: int = 1
    lora_layers: int = 0  # the adapters have as many parameters as this many layers
    lora_rank: int = 0  # in place of the rank that gives them those
    rate: float = 0
    seed: int = 0


def read_records(path):
    try:
        records = [json.loads(line) for line in Path(path).read_text("utf-8-sig").split("\n") if line.strip()]
        return [(record["question"], record["answer"]) for record in records]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"{path}: {error!r}. Each line needs a question and an answer.") from error


def answered(records, tokenizer):
    for question, answer in records:
        prompt = tokenizer(f"{question}\n")["input_ids"]
        ids = [*tokenizer(answer, add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
        if len(prompt) + len(ids) <= LONGEST_ANSWERED:
            yield {"input_ids": prompt + ids, "labels": [-100] * len(prompt) + ids}


def text_blocks(tokenizer):
    # The topics quote one another, which would put the test's text into training.
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    tokenizer.model_max_length = sys.maxsize
    ids = tokenizer("\n\n".join(paragraphs), add_special_tokens=False)["input_ids"]
    blocks = (ids[start : start + TEXT_BLOCK] for start in range(0, len(ids) - TEXT_BLOCK, TEXT_BLOCK))
    return [{"input_ids": block, "labels": block} for block in blocks]


def splits(job):
    """Batches to train, validate and test on. The seed chooses the first alone."""
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    pool = read_records(job.files[0]) if job.files else text_blocks(tokenizer)
    random.Random(0).shuffle(pool)
    test = read_records(job.files[1]) if job.files else [pool.pop() for _ in range(TEST_SAMPLES)]
    validation = [pool.pop() for _ in range(VALIDATION_SAMPLES)]
    random.Random(job.seed).shuffle(pool)
    pool, validation, test = (answered(part, tokenizer) if job.files else part for part in (pool, validation, test))
    chosen, tokens = [], 0
    for sample in pool:
        chosen.append(sample)
        if 0 < job.tokens <= (tokens := tokens + len(sample["input_ids"])):
            break
    if tokens < job.tokens:
        raise SystemExit(f"The {job.task} task has only {tokens:,} tokens. Lower --tokens.")
    return [batched(part, job.seed) for part in (chosen, validation, islice(test, TEST_SAMPLES))]


def batched(samples, seed):
    """Samples of like length go together, so that little is spent on padding."""
    samples = sorted(samples, key=lambda sample: len(sample["input_ids"]))
    groups = [samples[start : start + BATCH_SIZE] for start in range(0, len(samples), BATCH_SIZE)]
    random.Random(seed).shuffle(groups)
    return [
        {
            key: pad_sequence([torch.tensor(sample[key]) for sample in group], batch_first=True, padding_value=filler)
            for key, filler in (("input_ids", 0), ("labels", -100))
        }
        for group in groups
    ]


def with_lora(model, job):
    selector = Selector(model, FreezeOptions(0))
    shapes = [selector.weights[name].shape for name in selector.layers[-1]]
    for_each_rank = sum(sum(shape) for shape in shapes if len(shape) == 2) * (selector.stack.depth - job.n)
    rank = job.lora_rank or round(job.lora_layers * sum(shape.numel() for shape in shapes) / for_each_rank)
    layers = {"layers_to_transform": list(range(job.n, selector.stack.depth))}
    names = {name.split(".")[-2] for name in selector.layers[-1] if selector.weights[name].ndim == 2}
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=32, target_modules=names, **layers))


def loss_of(model, batch):
    """The head sees only the positions that are scored."""
    targets = batch["labels"][:, 1:].to(model.device)
    scored = targets != -100
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0][:, :-1][scored]):
        logits = model(input_ids=batch["input_ids"].to(model.device)).logits
    return torch.nn.functional.cross_entropy(logits.float(), targets[scored]), int(scored.sum())


class BatchTrainer(Trainer):
    def compute_loss(self, model, inputs, **_):
        return loss_of(model, inputs)[0]


@torch.no_grad()
def loss_per_token(model, batches):
    with torch.autocast(model.device.type, torch.bfloat16, enabled=FAST_BF16):
        losses = [loss_of(model.eval(), batch) for batch in batches]
    return sum(loss.item() * tokens for loss, tokens in losses) / sum(tokens for _, tokens in losses)


def train(job, batches, bf16, **settings):
    """The trained model."""
    sys.stdout = sys.stderr
    set_seed(job.seed)
    dtype, attention = torch.bfloat16 if bf16 else torch.float32, "eager" if bf16 and not GPU else "sdpa"  # the faster
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype, attn_implementation=attention)
    model.config.use_cache = False
    for weight in model.parameters():
        weight.data = weight.data.clone()  # out of its file, so that it counts as memory
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):  # no sample is seen twice
            module.p = 0.0
    model = with_lora(model, job) if job.lora_layers else model
    settings |= dict(per_device_train_batch_size=1, num_train_epochs=1, remove_unused_columns=False)
    settings |= dict(learning_rate=job.rate, warmup_steps=4, seed=job.seed, bf16=bf16, use_cpu=not GPU)
    freezing = FreezeTopN(job.n, train_every=job.train_every, trainable_dtype="float32", verify=False, lint=False)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, save_strategy="no", report_to=[], disable_tqdm=True, **settings)
        trainer = BatchTrainer(model, arguments, lambda batches: batches[0], batches, callbacks=[freezing])
        if batches:
            trainer.train()
    return model


def peak_memory(job):
    """Of tensors, in two steps on the largest batch, under gradient checkpointing."""
    largest = max(splits(job)[0], key=lambda batch: batch["input_ids"].numel())
    with allocations() as measured:
        train(job, [largest] * 2, bf16=True, gradient_checkpointing=True)
    return {"peak_bytes": measured.peak}


def fine_tune(job, to_beat=math.inf):
    """A run that does not beat that validation loss is not tested."""
    batches, validation, test = splits(job)
    # Processor time, unlike the wall clock, does not depend on what else the machine runs.
    clock = time.perf_counter if GPU else time.process_time
    started, model = clock(), train(job, batches if job.rate else [], FAST_BF16)
    seconds, validation_loss = clock() - started, loss_per_token(model, validation)
    trained = select(model, FreezeOptions(0))
    return {
        "bf16": FAST_BF16,
        "seconds": seconds,
        "trainable": trained.trainable_parameters,
        "layers": spans(set(range(trained.stack.depth)) - set(trained.frozen_layers)),
        "validation_loss": math.inf if math.isnan(validation_loss) else validation_loss,
        "test_loss": loss_per_token(model, test) if validation_loss <= to_beat else None,
    }
