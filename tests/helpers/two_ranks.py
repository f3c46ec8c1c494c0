"""Real engines on two ranks: over gloo on a CPU, or over NCCL on one card."""

import datetime
import importlib
import multiprocessing
import os
import re
import socket
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from helpers import card, tiny
from hf_freeze import FreezeTopN
from hf_freeze.models.tree import plain_name

ENGINES = {
    "ddp": {},
    "zero1": {"stage": 1},
    "zero2": {"stage": 2},
    "zero3": {"stage": 3},
    "zero3-late": {"stage": 3, "late": True},  # loaded before zero.Init could act
    "zero3-offload": {"stage": 3, "offload": True},
    "zero2-own-adam": {"stage": 2, "own_adam": True},
    "zero3-own-adam": {"stage": 3, "own_adam": True},
    "fsdp2": {"fsdp": 2},
    "fsdp1": {"fsdp": 1},
}
BACKEND = "nccl" if tiny.GPU else "gloo"
# CUDA does not survive a fork, and importing DeepSpeed starts it.
_context = multiprocessing.get_context("spawn" if tiny.GPU else "forkserver")
multiprocessing.set_forkserver_preload(["helpers.preloaded"])


def fork(target, *args):
    """Start `target(*args)` in a new process, and return the process."""
    process = _context.Process(target=target, args=args)
    process.start()
    return process


def free_port():
    """A TCP port on this machine that is not in use."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(case, *args, timeout=180, collective_timeout=120, **kwargs):
    """Call `case(*args, **kwargs)` on both ranks, and return their results in rank order.

    A rank that raises or hangs fails the test. `timeout` limits the whole run, and `collective_timeout` each
    collective, in seconds.
    """
    if card.is_installed():
        pytest.skip("the simulated card has no NCCL")
    if "fsdp2" in args and not tiny.GPU and torch.__version__ < "2.8":
        pytest.skip("FSDP2 needs a GPU on this torch")
    with tempfile.TemporaryDirectory() as folder:
        shared = (free_port(), os.getcwd(), folder, collective_timeout, case, args, kwargs)
        processes = [fork(_run_rank, rank, *shared) for rank in range(2)]
        _wait_for(processes, timeout)
        statuses = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
            process.join()
        logs = "\n".join(path.read_text()[-3000:] for path in sorted(Path(folder).glob("*.log")))
        # Raise a rank's missing module here, as if this process had imported it.
        if missing := re.search(r"ModuleNotFoundError: No module named '(?P<module>\w+)'", logs):
            raise ModuleNotFoundError(name=missing["module"])
        assert statuses == [0, 0], f"exit statuses {statuses} (None: still running)\n{logs}"
        return [torch.load(Path(folder, f"{rank}.pt"), weights_only=False) for rank in range(2)]


def _wait_for(processes, timeout):
    """Wait until all the processes have ended, one has failed, or the time is up."""
    deadline = time.monotonic() + timeout
    while time.monotonic() <= deadline:
        statuses = [process.exitcode for process in processes]
        all_ended = None not in statuses
        one_failed = any(statuses)
        if all_ended or one_failed:
            return
        time.sleep(0.05)


def _run_rank(rank, port, working_directory, output_folder, collective_timeout, case, args, kwargs):
    """The body of one rank's process: run `case`, and leave its output and its result in `output_folder`."""
    os.chdir(working_directory)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", WORLD_SIZE="2")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2", LOG=f"{output_folder}/{rank}.log")
    if tiny.GPU:
        # NCCL lets two ranks share a card only if it takes them for two machines.
        os.environ.update(LOCAL_RANK="0", NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo")
        os.environ.update(NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
    warnings.filterwarnings("ignore", category=FutureWarning)
    with open(os.environ["LOG"], "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        importlib.import_module("helpers.preloaded")  # for its side effects
        dist.init_process_group(BACKEND, timeout=datetime.timedelta(seconds=collective_timeout))
        torch.save(case(*args, **kwargs), f"{output_folder}/{rank}.pt")
        dist.barrier()
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
    os._exit(0)


def printed():
    """What this rank has printed so far."""
    sys.stderr.flush()
    return Path(os.environ["LOG"]).read_text()


def zero_config(stage, offload=False, own_adam=False, gather=True, **_):
    """A DeepSpeed config for tiny models, with buckets and thresholds so small that ZeRO-3 really shards them.

    `own_adam` has DeepSpeed build the optimizer, and `gather` has ZeRO-3 save whole weights. Other keywords are
    ignored, so that an entry of ENGINES can be passed whole.
    """
    zero = {"stage": stage, "reduce_bucket_size": 2000, "allgather_bucket_size": 2000}
    if stage == 3:
        zero |= {"stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 0}
        zero |= {"stage3_max_reuse_distance": 0, "stage3_gather_16bit_weights_on_model_save": gather}
    if offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": False}
        zero["offload_param"] = {"device": "cpu", "pin_memory": False}
    config = {"zero_optimization": zero, "bf16": {"enabled": "auto"}, "zero_force_ds_cpu_optimizer": False}
    if own_adam:
        config["optimizer"] = {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}}
    return config | {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
    }


def trainer(engine, load, *callbacks, data=None, fsdp_config=None, gather=True, kind=tiny.Trainer, **changes):
    """A Trainer on the named engine. `load` makes the model, at the moment when a real script would."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    # Forget the engine of the last Trainer in this process.
    AcceleratorState._reset_state(reset_partial_state=True)
    unset_hf_deepspeed_config()
    settings = ENGINES[engine]
    collator = changes.pop("collator", None)
    model = load() if settings.get("late") else None
    if "stage" in settings:
        deepspeed = importlib.import_module("deepspeed")
        changes["deepspeed"] = zero_config(**settings, gather=gather)
    if "fsdp" in settings:
        version = settings["fsdp"]
        os.environ.update(FSDP_VERSION=str(version), ACCELERATE_TORCH_DEVICE="cuda:0" if tiny.GPU else "cpu")
        options = {"version": version, "sync_module_states": False, **(fsdp_config or {})}
        changes |= {"fsdp": True if tiny.V5 else "full_shard auto_wrap", "fsdp_config": options}
    arguments = tiny.arguments(**changes)
    if "stage" in settings:
        deepspeed.init_distributed(BACKEND)
    if "fsdp" in settings:
        # accelerate would not choose FSDP for ranks on a CPU.
        arguments.distributed_state.distributed_type = DistributedType.MULTI_GPU
        if not tiny.V5:
            os.environ["FSDP_RESHARD_AFTER_FORWARD"] = "true" if version == 2 else "FULL_SHARD"
            os.environ["FSDP_STATE_DICT_TYPE"] = options.get("state_dict_type", "FULL_STATE_DICT")
    data = tiny.samples(32) if data is None else data
    model = tiny.without_kv_cache(model or load(), changes)
    return kind(model, arguments, collator, train_dataset=data, eval_dataset=data[:4], callbacks=list(callbacks))


def assert_engine(run, engine):
    """Assert that the run used the named engine. Each can fall back silently on DDP, or on unrelated processes."""
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
    from torch.nn.parallel import DistributedDataParallel

    settings = ENGINES[engine]
    assert run.args.world_size == 2
    if "stage" in settings:
        assert run.model_wrapped.zero_optimization_stage() == settings["stage"]
        assert bool(run.model_wrapped.zero_offload_param()) == settings.get("offload", False)
    else:
        kinds = {None: DistributedDataParallel, 1: FullyShardedDataParallel, 2: FSDPModule}
        assert isinstance(run.model_wrapped, kinds[settings.get("fsdp")])


def whole_weights(run):
    """Gather the Trainer's sharded weights, and return CPU copies by their names without wrappers' prefixes.

    Both ranks must call it.
    """
    from torch.distributed.fsdp import FullyShardedDataParallel

    if isinstance(run.model, FullyShardedDataParallel):
        with FullyShardedDataParallel.summon_full_params(run.model, writeback=False):
            return _cpu_copies(run.model)
    for module in run.model.modules():
        if hasattr(module, "reshard"):  # an FSDP2 unit, which an evaluation may have left gathered
            module.reshard()
    if not run.is_deepspeed_enabled:
        return _cpu_copies(run.model)
    with importlib.import_module("deepspeed").zero.GatheredParameters(list(run.model.parameters())):
        dist.barrier()  # DeepSpeed may wait only for its last gather, and gloo does not finish them in order
        return _cpu_copies(run.model)


def _cpu_copies(model):
    """CPU copies of a model's weights by their names without wrappers' prefixes. A DTensor is gathered first."""
    copies = {}
    for name, weight in model.named_parameters():
        whole = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        copies[plain_name(name)] = whole.detach().to("cpu", copy=True)
    return copies


def held(run):
    """The tensors that the Trainer `run` holds on this rank, as lists by kind, read from the engine itself.

    The kinds are "adam" (its moments), "weights", "masters" (DeepSpeed only) and "gradients" (not under ZeRO 0-2).
    Call it before the optimizer's step to see the gradients.
    """
    weights = list(run.model.parameters())
    optimizer = run.model_wrapped.optimizer if run.is_deepspeed_enabled else run.optimizer
    kinds = {
        "adam": _local_parts(_adam_moments(optimizer.optimizer)),
        "weights": _local_parts(getattr(weight, "ds_tensor", weight) for weight in weights),
    }
    if not run.is_deepspeed_enabled:
        kinds["gradients"] = _local_parts(weight.grad for weight in weights)
    elif run.model_wrapped.zero_optimization_stage() < 3:
        kinds["masters"] = list(optimizer.single_partition_of_fp32_groups)
    else:
        kinds["masters"] = list(optimizer.fp32_partitioned_groups_flat)
        kinds["gradients"] = _zero3_gradient_buffers(optimizer)
    return kinds


def _local_parts(tensors):
    """This rank's part of each tensor that is not None."""
    parts = []
    for tensor in tensors:
        if hasattr(tensor, "to_local"):
            parts.append(tensor.to_local())
        elif tensor is not None:
            parts.append(tensor)
    return parts


def _adam_moments(optimizer):
    """Yield the first and second moments in an Adam optimizer's state."""
    for state in optimizer.state.values():
        for key, tensor in state.items():
            if key.startswith("exp_avg"):
                yield tensor


def _zero3_gradient_buffers(optimizer):
    """ZeRO-3's flat gradient buffers. By its release, DeepSpeed has one, a list or a dict of them."""
    buffers = getattr(optimizer, "grad_partitions_flat_buffers", None)
    if not buffers:
        return [optimizer.grad_partitions_flat_buffer]
    if isinstance(buffers, dict):
        return list(buffers.values())
    return list(buffers)


SHARDED = {"fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}


def load_base():
    """Load the model that `tiny.saved_model` has put in the folder "base"."""
    return AutoModelForCausalLM.from_pretrained("base")


def observe(engine, load, *callbacks, resume=None, **changes):
    """Train on the named engine, and return a dict of what this rank saw.

    "weights" are the final ones, "losses" those of training and then evaluation, "sizes" the most elements held of
    each kind in `held`, and "printed" this rank's output.
    """
    sizes = {}

    def record_sizes(**_):
        for kind, tensors in held(run).items():
            numel = sum(tensor.numel() for tensor in tensors)
            sizes[kind] = max(sizes.get(kind, 0), numel)

    watchers = (tiny.on("pre_optimizer_step", record_sizes), tiny.on("optimizer_step", record_sizes))
    run = trainer(engine, load, *callbacks, *watchers, **changes)
    run.train(resume_from_checkpoint=resume)
    assert_engine(run, engine)
    losses = tiny.losses(run) + tiny.losses(run, "eval_loss")
    return {"weights": whole_weights(run), "losses": losses, "sizes": sizes, "printed": printed()}


def broken_and_unbroken(engine, changes, **freezing):
    """Observe a run of four steps, and the same run stopped at step 2 and resumed. Return (unbroken, resumed)."""
    settings = dict(max_steps=4, save_strategy="steps", save_steps=2, **tiny.checkpointing("default"), **changes)
    unbroken = observe(engine, load_base, FreezeTopN(2, **freezing), folder="unbroken", **settings)
    stop = tiny.on("save", lambda control, **_: setattr(control, "should_training_stop", True))
    observe(engine, load_base, FreezeTopN(2, **freezing), stop, **settings)
    resumed = observe(engine, load_base, FreezeTopN(2, **freezing), resume=True, **settings)
    return unbroken, resumed
