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
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        arguments = transformers.TrainingArguments(
            folder, max_steps=60, save_strategy="no", report_to=[], disable_tqdm=True
        )
        data = [{"input_ids": [3, 4], "labels": [3, 4]}] * 512
        transformers.Trainer(
            model, arguments, train_dataset=data, callbacks=[Clock(), *[FreezeTopN(26)] * with_callback]
        ).train()
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(ends))


if __name__ == "__main__":
    torch.set_num_threads(1)
    added = statistics.median(step_seconds(True) - step_seconds(False) for _ in range(5))
    print(f"FreezeTopN adds {added * 1000:.2f} ms to a step of a 30-layer model")
