"""What FreezeTopN adds to a step after the first, on a model so narrow that little else is left to time.

python benchmarks/overhead.py
"""

import contextlib
import io
import itertools
import statistics
import tempfile
import time

import torch
import transformers

from hf_freeze import FreezeTopN


def step_seconds(with_callback):
    sizes = dict(hidden_size=8, intermediate_size=8, num_attention_heads=1, vocab_size=8, num_hidden_layers=30)
    model, ends = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)), []
    model.gradient_checkpointing_enable({"use_reentrant": False})
    if not with_callback:
        # The same work by hand: no graph and no checkpoint in the prefix.
        if hasattr(model, "_require_grads_hook"):
            model.disable_input_require_grads()
        for module in (model.model.embed_tokens, *model.model.layers[:26]):
            module.requires_grad_(False).gradient_checkpointing = False

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.thread_time())

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        arguments = transformers.TrainingArguments(
            folder, max_steps=40, save_strategy="no", report_to=[], disable_tqdm=True
        )
        data = [{"input_ids": [3, 4], "labels": [3, 4]}] * 512
        transformers.Trainer(
            model, arguments, train_dataset=data, callbacks=[Clock(), *[FreezeTopN(26)] * with_callback]
        ).train()
    # The fastest step, since a busy machine only ever adds time, and adds more than we do.
    return min(later - earlier for earlier, later in itertools.pairwise(ends))


if __name__ == "__main__":
    torch.set_num_threads(1)
    pairs = [(step_seconds(True) * 1000, step_seconds(False) * 1000) for _ in range(7)]
    least, *_, most = added = sorted(ours - plain for ours, plain in pairs)
    step = statistics.median(plain for _, plain in pairs)
    print(f"FreezeTopN adds {statistics.median(added):.2f} ms ({least:.2f} to {most:.2f}) to a step of {step:.1f} ms")
