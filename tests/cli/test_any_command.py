"""What `hf-freeze run` hands to a command, and what it hands back. Nothing here trains, so it is quick."""

import json
import os
import pty
import random
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import yaml

from helpers import tiny
from hf_freeze.launching.job_files import take_job_keys
from hf_freeze.launching.request_files import new_request

RUN = [sys.executable, "-m", "hf_freeze", "run"]
N = ["--freeze_top_layers", "2"]
# Stands where a framework's worker would: it reports the request and its arguments, and fails so that no more is asked.
REPORT = """
import json, os, sys
from hf_freeze.config.request_in_environment import requested_options
files = {os.path.basename(word): open(word.rpartition("=")[2]).read() for word in sys.argv[1:] if word.endswith("yaml")}
options = vars(requested_options()[0])
print(json.dumps({**options, "argv": sys.argv[1:], "files": files, "torch": "torch" in sys.modules}, default=str))
sys.exit(7)
"""


@pytest.fixture(autouse=True)
def temporary(monkeypatch):
    folder = Path("tmp").resolve()
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    Path("report.py").write_text(REPORT)
    return folder


def program(name, text):
    Path(name).write_text(text)
    Path(name).chmod(0o755)
    return f"./{name}"


def reported(*words):
    result = tiny.command("run", *words)
    assert result.returncode == 7, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("form", ["script", "module", "python", "console script", "grandchild", "shell", "after --"])
def test_the_request_reaches_every_python_process_and_leaves_nothing_behind(form, temporary):
    start = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, 'report.py', *sys.argv[1:]]))"
    Path("parent.py").write_text(start)
    command = {
        "script": ["report.py"],
        "module": ["-m", "report"],
        "python": [sys.executable, "-u", "report.py"],
        "console script": [program("tool", f"#!{sys.executable}\n{REPORT}")],
        "grandchild": ["parent.py"],
        "shell": [program("job.sh", f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:." {sys.executable} parent.py "$@"')],
        "after --": ["--freeze_also", "lm_head", "--", "report.py"],
    }[form]
    seen = reported(*command, "--freeze_vit", "true", *N, "--text", "a b")
    assert (seen["n"], seen["argv"], seen["torch"]) == (2, ["--freeze_vit", "true", "--text", "a b"], False)
    assert not list(temporary.iterdir())


def test_the_users_sitecustomize_still_runs_and_is_the_one_that_imports(monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import sys; sys.runs = getattr(sys, 'runs', 0) + 1; MINE = True")
    monkeypatch.setenv("PYTHONPATH", f"{Path('site').resolve()}{os.pathsep}{os.environ['PYTHONPATH']}")
    show = "import sitecustomize, sys; print(sitecustomize.MINE, sys.runs, sys.path); sys.exit(7)"
    plain = tiny.command(program=["-c", show])
    assert tiny.command("run", sys.executable, "-c", show, *N).stdout == plain.stdout and "True 1" in plain.stdout


WAIT = "import signal, sys, time; {}; print('ready', flush=True); time.sleep(60)"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
@pytest.mark.parametrize("handled", [True, False])
def test_a_signal_reaches_the_command_and_its_end_comes_back(number, handled, temporary):
    handler = f"signal.signal({number:d}, {'lambda *_: sys.exit(9)' if handled else 'signal.SIG_DFL'})"
    line = [*RUN, sys.executable, "-c", WAIT.format(handler), *N]
    with subprocess.Popen(line, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(30) == (9 if handled else -number)
    assert not list(temporary.iterdir())


WORKER = """
import os, signal, sys, time
def save_and_end(*_):
    time.sleep(0.5)
    open("saved", "a").write("x")
    sys.exit(0)
signal.signal(getattr(signal, sys.argv[1]), save_and_end)
print(os.getpid(), flush=True)
time.sleep(60)
"""


def started(script):
    """`hf-freeze run` of a shell script that prints the id of a process, and that process."""
    Path("worker.py").write_text(WORKER)
    line = [*RUN, "bash", "-c", script.replace("python", sys.executable), *N]
    hear_hangups = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    run = subprocess.Popen(line, stdout=subprocess.PIPE, start_new_session=True, preexec_fn=hear_hangups)
    with run.stdout:
        return run, psutil.Process(int(run.stdout.readline()))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("SIGTERM", "python worker.py SIGTERM; true"),
        ("SIGHUP", "bash -c 'python worker.py SIGHUP; true'; true"),
        ("SIGTERM", "setsid python worker.py SIGTERM & wait"),
    ],
)
def test_a_signal_reaches_a_worker_behind_a_shell_once_and_the_run_ends_after_it(name, script, temporary):
    run, worker = started(script)
    run.send_signal(getattr(signal, name))
    assert run.wait(30) == -getattr(signal, name)
    assert has_ended(worker) and Path("saved").read_text() == "x" and not list(temporary.iterdir())


def test_a_request_for_a_checkpoint_reaches_the_process_that_handles_it_and_kills_no_other():
    run, _ = started("python worker.py SIGUSR1; exit 7")
    run.send_signal(signal.SIGUSR1)
    assert run.wait(30) == 7 and Path("saved").read_text() == "x"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_script_that_is_killed_leaves_no_files(number, temporary):
    Path("wait.py").write_text(WAIT.format("pass"))
    Path("job.yaml").write_text("freeze_top_layers: 2\nseed: 1")
    with subprocess.Popen([*RUN, "wait.py", "job.yaml"], stdout=subprocess.PIPE, start_new_session=True) as run:
        run.stdout.readline()
        helpers = psutil.Process(run.pid).children()
        assert list(temporary.iterdir())
        os.killpg(run.pid, number)
    deadline = time.monotonic() + 30
    while not all(map(has_ended, helpers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert run.returncode == -number and not list(temporary.iterdir())


def test_ctrl_c_at_a_terminal_reaches_the_command_once():
    count = """
import os, signal, sys, time
reading, writing = os.pipe()
os.set_blocking(writing, False)
signal.set_wakeup_fd(writing)
signal.signal(signal.SIGINT, lambda *_: None)
print("ready", flush=True)
os.read(reading, 1)
time.sleep(0.5)
os.write(writing, b"x")
sys.exit(10 + len(os.read(reading, 9)))
"""
    ours, theirs = pty.openpty()
    line = ["setsid", "--ctty", "--wait", *RUN, sys.executable, "-c", count, *N]
    with subprocess.Popen(line, stdin=theirs, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        os.write(ours, b"\x03")
        assert process.wait(30) == 11
    os.close(ours), os.close(theirs)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("no-such-tool sft", "no-such-tool does not exist"),
        (f"{sys.executable} -uI work.py", "runs Python with -uI"),
        ("./isolated", "runs Python with -E"),
        ("./sbatch work.py", "Put it first"),
        ("./deepspeed -H hosts work.py", "--module hf_freeze run"),
        ("./deepspeed --hostfile hosts --include a@b:0 work.py", "--module hf_freeze run"),
        ("./accelerate launch --use_deepspeed --num_machines 2 work.py", "-m hf_freeze run"),
        (f"{sys.executable} -W ignore -I work.py", "runs Python with -I"),
        ("job.sh", "hf-freeze run bash job.sh"),
        ("work.py --freeze_slim_checkpoint", "Did you mean --freeze_slim_checkpoints"),
        ("sh nested.sh", "is inside another"),
        ("./accelerate launch --config_file pdsh.yaml work.py", "-m hf_freeze run"),
        ("work.py typo.yaml", "typo.yaml:2: freeze_top_layer is not a key. Did you mean freeze_top_layers?"),
        ("work.py bad.yaml", "bad.yaml:1: train_every must be a whole number"),
        ("work.py list.yaml", "list.yaml:1: freeze_top_layers takes one value"),
        ("work.py freeze_top_layer=3", "Did you mean --freeze_top_layers"),
    ],
)
def test_what_would_freeze_nothing_is_refused_before_it_starts(words, message):
    Path("work.py").write_text("open('started', 'w')  # try --freeze_slim_checkpoints")
    Path("job.sh").write_text("touch started")
    Path("nested.sh").write_text(f"{' '.join(RUN)} work.py --freeze_top_layers 3")
    program("isolated", f"#!{sys.executable} -E\nopen('started', 'w')")
    for name in ("sbatch", "deepspeed", "accelerate"):
        program(name, "#!/bin/sh\ntouch started")
    Path("hosts").write_text("a slots=8\nb slots=8\n")
    Path("pdsh.yaml").write_text("num_machines: 2\ndistributed_type: DEEPSPEED")
    Path("typo.yaml").write_text("a: 1\nfreeze_top_layer: 2")
    Path("bad.yaml").write_text("freeze_train_every: often")
    Path("list.yaml").write_text("freeze_top_layers: [1, 2]")
    result = tiny.command("run", *words.split(), *N)
    assert (result.returncode, message in result.stderr, Path("started").exists()) == (2, True, False), result.stderr


@pytest.mark.parametrize("choice", ["-i a", "--exclude b", "--num_nodes 1", "--no_ssh"])
def test_deepspeed_may_take_one_of_several_hosts(choice):
    Path("hosts").write_text("a slots=8\nb slots=8\n")
    launcher = program("deepspeed", f"#!{sys.executable}\n{REPORT}")
    assert reported(launcher, "-H", "hosts", *choice.split(), *N)["n"] == 2


def test_a_key_that_looks_meant_for_us_is_not_dropped_silently():
    Path("job.yaml").write_text("train_every: 3\ntraining:\n  freeze_keep: [embed_tokens]")
    warnings = tiny.command("run", "report.py", "job.yaml", *N).stderr
    assert "job.yaml:1: warning" in warnings and "job.yaml:3: warning" in warnings


def test_any_valid_yaml_is_passed_on():
    theirs = "a: “Be brief” is the rule\nb:\n- 'You’re helpful'\nc: !!python/tuple [1]\nd: !include x.yaml\n"
    Path("job.yaml").write_text(f"{theirs}freeze_top_layers: 3\n", "utf-8")
    seen = reported("report.py", "job.yaml")
    assert seen["n"] == 3
    assert yaml.load(seen["files"]["job.yaml"], yaml.BaseLoader) == yaml.load(theirs, yaml.BaseLoader)


def test_a_shell_script_that_replaces_pythonpath_is_warned_first_and_fails_at_its_end():
    Path("job.sh").write_text("export PYTHONPATH=src\necho started >&2")
    result = tiny.command("run", "sh", "job.sh", *N)
    assert result.returncode == 2
    assert 0 < result.stderr.find("[not-reached]") < result.stderr.find("started") < result.stderr.find("did nothing")


JOB = """\ufeff# my job
learning_rate: 2e-5  # as people write it
freeze_top_layers: -8
freeze_keep:
  - embed_tokens
  - "*.norm"
freeze-slim-checkpoints: yes
freeze_cache_dir:
freeze_vision_tower: no
system: "say “hi”"
""".replace("\n", "\r\n")


@pytest.mark.parametrize("naming", [["job.yaml"], ["--config", "job.yaml"], ["--config=job.yaml"], ["config=job.yaml"]])
def test_our_keys_in_a_job_are_taken_and_the_frameworks_arrive_as_written(naming):
    Path("job.yaml").write_bytes(JOB.encode())
    seen = reported("-m", "report", *naming)
    assert (seen["n"], seen["keep"], seen["slim_checkpoints"]) == (-8, ["embed_tokens", "*.norm"], True)
    as_written = yaml.load(seen["files"]["job.yaml"], yaml.BaseLoader)
    assert as_written == {"learning_rate": "2e-5", "freeze_vision_tower": "no", "system": "say “hi”"}
    assert Path("job.yaml").read_bytes() == JOB.encode()


def test_the_command_line_wins_over_the_job():
    Path("job.yaml").write_bytes(JOB.encode())
    typed = ["freeze_top_layers=3", "--freeze_keep", "lm_head", "--freeze_slim_checkpoints", "false"]
    seen = reported("report.py", "job.yaml", *typed)
    assert (seen["n"], seen["keep"], seen["slim_checkpoints"], len(seen["argv"])) == (3, ["lm_head"], False, 1)


def test_a_file_without_our_keys_is_passed_on_unread():
    files = {
        "own.yaml": "# freeze_top_layers: 1\nfreeze_trainable_layers: 2\nmodel: !include other.yaml",
        "broken.yaml": "a: [",
        "rows.json": '[{"freeze_keep": "x"}]',
        "lines.json": '{"freeze_keep": "x"}\n{"freeze_keep": "y"}\n',
    }
    for name, text in files.items():
        Path(name).write_text(text)
    seen = reported("report.py", *files, *N)
    assert (seen["argv"], seen["keep"]) == (list(files), [])


def test_what_a_script_writes_beside_its_job_file_is_not_deleted(temporary):
    Path("job.json").write_text('{"freeze_top_layers": 2, "a": 1}')
    Path("work.py").write_text("import pathlib, sys; pathlib.Path(sys.argv[1]).with_name('model').touch(); sys.exit(7)")
    result = tiny.command("run", "work.py", "job.json")
    (kept,) = temporary.rglob("model")
    assert str(kept.parent.parent) in result.stderr


@pytest.mark.parametrize("suffix", [".yaml", ".json"])
def test_any_job_keeps_all_but_our_keys(suffix):
    draw = random.Random(0)
    values = [1, 2e-5, "2e-5", "no", None, True, "a: b # c", "é “q”", "two\n\tlines\n", [1, {"a": 2}], "${x}"]
    ours = {"freeze_top_layers": 0.5, "freeze_also": ["a", "b"], "freeze_verify": False}
    for _ in range(60):
        theirs = {f"{draw.choice(['key', 'freeze_own'])}{i}": draw.choice(values) for i in range(draw.randrange(6))}
        job = dict(draw.sample([*theirs.items(), *ours.items()], len(theirs) + len(ours)))
        style = dict(default_flow_style=draw.choice([True, False, None]), allow_unicode=draw.random() < 0.5)
        text = yaml.safe_dump(job, **style) if suffix == ".yaml" else json.dumps(job, ensure_ascii=False, indent=1)
        Path(f"job{suffix}").write_text(text, draw.choice(["utf-8", "utf-8-sig"]), newline=draw.choice(["\n", "\r\n"]))
        with new_request() as request:
            flags, (copy,) = take_job_keys([f"job{suffix}"], request, ())
            assert (yaml.safe_load if suffix == ".yaml" else json.loads)(Path(copy).read_text("utf-8")) == theirs, text
        assert flags == {"freeze_top_layers": ["0.5"], "freeze_also": ["a", "b"], "freeze_verify": ["False"]}


def taken_from(text):
    """Our keys in a job file, and what the framework gets in its place."""
    Path("job.yaml").write_text(text)
    with new_request() as request:
        flags, (copy,) = take_job_keys(["job.yaml"], request, ())
        return flags, yaml.safe_load(Path(copy).read_text())


@pytest.mark.parametrize(
    ("text", "n", "rest"),
    [
        ("<<: {freeze_top_layers: 4, seed: 1}", "4", {"seed": 1}),
        ("<<: {freeze_top_layers: 4, seed: 1}\nfreeze_top_layers: 5\nseed: 2", "5", {"seed": 2}),
        ("<<: [{freeze_top_layers: 4, seed: 1}, {freeze_top_layers: 5, seed: 2}]", "4", {"seed": 1}),
        ("<<: {<<: {freeze_top_layers: 4}, seed: 1}", "4", {"seed": 1}),
        ("usual: &usual {freeze_top_layers: 4}\n<<: *usual", "4", {"usual": {"freeze_top_layers": 4}}),
    ],
)
def test_a_key_that_is_merged_in_is_obeyed_and_left_out_of_the_copy(text, n, rest):
    with tiny.warned() as warnings:
        assert taken_from(text) == ({"freeze_top_layers": [n]}, rest)
    assert not warnings


@pytest.mark.parametrize("word", ["false", "no", "Off", "null", "none"])
def test_a_word_for_off_in_a_job_switches_an_option_off(word):
    names = ("cache_dir", "trainable_dtype", "layers_path", "gpu_memory", "seq_len")
    Path("job.yaml").write_text("freeze_top_layers: 2\n" + "".join(f"freeze_{name}: {word}\n" for name in names))
    seen = reported("report.py", "job.yaml")
    assert [seen[name] for name in names] == [None] * len(names)
