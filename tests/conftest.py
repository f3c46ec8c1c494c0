"""The tests run on a CPU, on the simulated card or on a GPU, and from a checkout with the package not installed."""

import gc
import os
from collections import defaultdict
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for results that repeat bit for bit
# One card, or Trainer would use DataParallel.
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
# For the processes that tests start.
_ROOT = Path(__file__).resolve().parent.parent
_PATHS = [_ROOT, _ROOT / "tests", _ROOT / "benchmarks", os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, _PATHS)))

import pytest  # noqa: E402

OPTIONAL = ("bitsandbytes", "datasets", "deepspeed", "peft", "trl")
pytest.register_assert_rewrite("helpers")


def pytest_addoption(parser):
    parser.addoption("--draws", type=int, default=12, help="how many runs the twin tests draw")
    parser.addoption("--card", action="store_true", help="run on the simulated card, if this machine can have it")


def pytest_configure(config):
    from helpers import card

    if config.getoption("card") and not card.why_unavailable():
        card.install()


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own working directory, and accelerate forgets the last test's settings."""
    from accelerate.state import AcceleratorState

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path_factory.getbasetemp() / "assets"))
    environment = dict(os.environ)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.clear()
    os.environ.update(environment)
    # Every train() collects garbage. This keeps what the tests so far have imported out of it.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def one_tracing_process(request, monkeypatch):
    """The planner's child takes seconds to start, so the tests share one, except those that are about it."""
    from hf_freeze.planning.live_planner import LivePlanner
    from hf_freeze.planning.tracing import trace_process

    if request.node.get_closest_marker("own_tracer") is None:
        monkeypatch.setattr(trace_process, "_IDLE_SECONDS", 3600)
        always = property(lambda _: True, lambda _, value: None)
        monkeypatch.setattr(LivePlanner, "_tracer_was_running", always, raising=False)


@pytest.fixture(scope="session")
def traces_by_model():
    return defaultdict(dict)


@pytest.fixture(autouse=True)
def shared_traces(request, monkeypatch, traces_by_model):
    """A planner traces each kind of step once. The tests' planners for equal models share what they have traced."""
    from hf_freeze.models.model_description import ModelDescription
    from hf_freeze.planning.memory.activation_peak import Peaks

    def cached_trace(peaks, *arguments):
        if not peaks._traces:
            description = ModelDescription.of(peaks.model)
            description.config.pop("_name_or_path", None)
            peaks._traces = traces_by_model[repr(description)]
        return usual(peaks, *arguments)

    usual = Peaks._cached_trace
    if request.node.get_closest_marker("own_tracer") is None:
        monkeypatch.setattr(Peaks, "_cached_trace", cached_trace)


@pytest.fixture(autouse=True, scope="session")
def nothing_is_compiled():
    """bitsandbytes compiles its kernels for a CPU, anew for each shape, and that takes longer than its tests."""
    import torch

    if not torch.version.cuda:
        torch._dynamo.config.disable = True


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark each everyday case of a test but the first."""
    seen = set()
    for item in items:
        if not (item.get_closest_marker("slow") or item.get_closest_marker("cpu")):
            test = item.nodeid.partition("[")[0]
            if test in seen:
                item.add_marker("further")
            seen.add(test)


def pytest_runtest_setup(item):
    import torch

    from helpers import card

    if item.get_closest_marker("card") and not card.is_installed():
        pytest.skip(card.why_unavailable() or "needs the simulated card: pass --card")
    if item.get_closest_marker("gpu") and (card.is_installed() or not torch.cuda.is_available()):
        pytest.skip("needs a GPU")
    if item.get_closest_marker("cpu") and torch.cuda.is_available():
        pytest.skip("runs on a CPU only")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A race on the simulated card fails a test. One that needs an optional library skips without it, but not in CI."""
    from helpers import card

    card.take_race()
    try:
        result = yield
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL or os.environ.get("CI"):
            raise
        pytest.skip(f"needs {error.name}")
    if race := card.take_race():
        pytest.fail(f"a stream race: {race}")
    return result
