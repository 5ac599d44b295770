"""What passes through the launcher, and what it says when it cannot help."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace

import hosts
import pytest
import seeded
from hosts import LAUNCHER, MIB, actions, launcher, run

# Prints each signal's number, until the last that it is sent. Real-time signals are never merged.
LISTENER = """
import signal
wanted = {signal.SIGINT, signal.SIGHUP, signal.SIGRTMIN, signal.SIGRTMAX}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print(0, flush=True)
while (number := signal.sigwait(wanted)) != signal.SIGRTMAX:
    print(int(number), flush=True)
"""

# Opens the library privately, as llama-cpp-python does.
PYTHON_HOST = """
import ctypes, sys
class Params(ctypes.Structure):
    _fields_ = [("unknown", ctypes.c_char * 512)]
class Batch(ctypes.Structure):
    _fields_ = [("unknown", ctypes.c_char * 56)]
llama = ctypes.CDLL(sys.argv[1])
def call(name, result, *arguments):
    getattr(llama, name).restype = result
    value = getattr(llama, name)(*arguments)
    return ctypes.c_void_p(value) if result is ctypes.c_void_p else value
model = call("llama_model_load_from_file", ctypes.c_void_p, sys.argv[2].encode(),
             call("llama_model_default_params", Params))
context = call("llama_init_from_model", ctypes.c_void_p, model,
               call("llama_context_default_params", Params))
tokens = (ctypes.c_int32 * 3)(1, 300, 400)
batch = call("llama_batch_get_one", Batch, tokens, 3)
assert call("llama_decode", ctypes.c_int, context, batch) == 0
print(call("llama_get_logits_ith", ctypes.POINTER(ctypes.c_float), context, -1)[:1000])
"""

# Makes a buffer of weights from outside libllama, as a vision encoder's loader does.
ENCODER = """
import ctypes, sys
ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
ggml = ctypes.CDLL(None)
kind, allocate = ggml.ggml_backend_cpu_buffer_type, ggml.ggml_backend_buft_alloc_buffer
kind.restype = allocate.restype = ctypes.c_void_p
buffer = allocate(ctypes.c_void_p(kind()), ctypes.c_size_t(8 << 20))
ggml.ggml_backend_buffer_set_usage(ctypes.c_void_p(buffer), 1)
"""


def complete(host, path, *flags):
    return [
        *host.tool("llama-completion"),
        "-m",
        path,
        "-p",
        "a",
        "-n",
        4,
        "-t",
        1,
        "-no-cnv",
        *flags,
    ]


def stats_in(path):
    return json.loads(path.read_text())


def test_streams_arguments_and_status():
    script = 'cat; echo "$@"; echo err >&2; exit 7'
    words = "--budget", "[a,b]", "", "--", "++", "--help"
    done = run(LAUNCHER, "--budget=1G", "sh", "-c", script, "sh", *words, input="in\n", status=7)
    assert done.stdout == f"in\n{' '.join(words)}\n"
    assert done.stderr.startswith("err\nspillway: nothing was streamed")
    run(LAUNCHER, "--", "sh", "-c", "kill -USR1 $$", status=-signal.SIGUSR1)
    run(LAUNCHER, "/no/such/program", status=127)
    run(LAUNCHER, __file__, status=126)


def test_each_signal_arrives_once():
    words = [LAUNCHER, sys.executable, "-c", LISTENER]
    with subprocess.Popen(words, stdout=subprocess.PIPE, start_new_session=True) as process:
        assert int(process.stdout.readline()) == 0
        for number in signal.SIGINT, signal.SIGHUP, signal.SIGRTMIN:
            os.kill(process.pid, number)
            assert int(process.stdout.readline()) == number
        os.killpg(process.pid, signal.SIGRTMIN)
        os.kill(process.pid, signal.SIGRTMAX)
        assert process.stdout.read().split() == [b"%d" % signal.SIGRTMIN]
    assert process.returncode == 0


def test_control_c_at_a_terminal():
    pid, terminal = pty.fork()
    if pid == 0:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A background job has it ignored.
        os.execv(LAUNCHER, [LAUNCHER, "sh", "-c", "test -t 0 && echo ready && exec sleep 60"])
    assert b"ready" in os.read(terminal, 100)
    os.write(terminal, b"\x03")
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGINT
    os.close(terminal)


def test_the_command_dies_with_the_launcher():
    words = [LAUNCHER, sys.executable, "-c", LISTENER]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
        assert process.stdout.read() == b""


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "COMMAND is required"),
        (["--budget"], 2, "--budget"),
        (["--budget", "lots", "true"], 2, "cannot read 'lots' as a size"),
        (["--budget", "512", "true"], 2, "512 B is too small"),
        (["--bugdet", "1G", "true"], 2, "--bugdet"),
        (["--stats", "/no/such/folder/stats", "true"], 1, "cannot write"),
        (["--stats", "/dev/full", "true"], 1, "cannot write"),
    ],
)
def test_wrong_command_lines(words, status, message):
    assert message in run(LAUNCHER, *words, status=status).stderr


def test_stats_never_replace_a_model(model):
    assert "is a model" in run(*launcher(stats=model("dense")), "true", status=1).stderr


def test_stats_replace_those_of_an_earlier_run(tmp_path):
    for folder in tmp_path, "/dev/shm":
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            for _ in range(2):
                run(*launcher(stats=file.name), "true")
            assert json.load(file)["passes"] == 0


@pytest.mark.parametrize("stream", ["/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"])
def test_stats_follow_what_a_stream_holds(stream, tmp_path):
    run("sh", "-c", '"$@" >log', "sh", *launcher(stats=stream), "echo", "reply", cwd=tmp_path)
    reply, _, stats = (tmp_path / "log").read_text().partition("\n")
    assert reply == "reply" and json.loads(stats)["passes"] == 0


def test_once_installed(host, model, tmp_path):
    folder = tmp_path / "a b:c"
    run("meson", "install", "-C", hosts.BUILD, "--no-rebuild", "--destdir", folder)
    [installed] = folder.rglob("bin/spillway-llama")
    assert list(folder.rglob("include/spillway-llama.h"))
    assert actions(run(installed, *host.driver(), model("dense"), "decode=1"))[0]["bytes_read"] > 0


def test_a_wrapper_script_and_a_python_program(each_host, model, tmp_path):
    words = sys.executable, "-c", PYTHON_HOST, each_host.lib / "libllama.so", model("dense")
    wrapper = "sh", "-c", 'cd / && "$@"; exit $?', "sh"
    done = run(*launcher("2MiB", "stats"), *wrapper, *words, cwd=tmp_path)
    assert done.stdout == run(*words).stdout
    assert stats_in(tmp_path / "stats")["bytes_read"] > 0
    assert re.fullmatch(
        r"spillway: used .* of a budget of 2 MiB; read .*", done.stderr.splitlines()[-1]
    )


def test_neither_the_loader_nor_the_warm_up_reads_the_model(each_host, model, tmp_path):
    path = model("large")
    hosts.drop_from_page_cache(path)
    words = complete(each_host, path, "-c", 256, "--mlock")
    assert "not locked" in run(*launcher("200MiB", tmp_path / "stats"), *words).stderr
    assert 0 < stats_in(tmp_path / "stats")["bytes_read"] < path.stat().st_size / 2
    cached = run("fincore", "--bytes", "--noheadings", "--output", "RES", path).stdout
    assert int(cached) < path.stat().st_size / 4


def test_a_model_that_fits_is_read_once_at_the_start(host, model, tmp_path):
    path = model("routed")
    done = run(*launcher(stats=tmp_path / "stats"), *complete(host, path, "-c", 256))
    assert re.search(r"in a budget of .*, chosen from", done.stderr)
    stats = stats_in(tmp_path / "stats")
    assert stats["expert_hit_rate"] == 1
    assert 0.95 < stats["bytes_read"] / path.stat().st_size < 1.05


def test_static_programs(model, tmp_path):
    source = hosts.ROOT / "tests/llama/own_loader.c"
    run("cc", "-static", source, "-o", tmp_path / "static")
    run("cc", source, "-o", tmp_path / "dynamic")
    for words in [tmp_path / "static"], [tmp_path / "dynamic"], ["env", tmp_path / "static"]:
        done = run(LAUNCHER, *words, model("dense"), status=0 if "env" in words else 1)
        assert "statically" in done.stderr and "BUILD_SHARED_LIBS" in done.stderr


def test_a_host_whose_layout_differs(host, model, tmp_path):
    other = tmp_path / "other_layout.so"
    source = hosts.ROOT / "tests/llama/other_layout.c"
    run("cc", "-shared", "-fPIC", "-idirafter", host.prefix / "include", source, "-o", other)
    after_ours = "sh", "-c", 'LD_PRELOAD=$LD_PRELOAD:$0 exec "$@"', other
    done = run(LAUNCHER, *after_ours, *host.driver(), model("dense"), "decode=1", status=3)
    assert "lays out ggml_tensor differently" in done.stderr and "-Dllama_include" in done.stderr


@pytest.mark.parametrize("flag", ["--no-mmap", "--direct-io"])
def test_a_model_that_is_not_mapped(each_host, model, flag, tmp_path):
    words = complete(each_host, model("mixtral"), "-c", 256, flag)
    refusal = run(*launcher("4MiB"), *words, status=None)
    assert refusal.returncode != 0
    assert re.search(f"do not fit the budget of 4 MiB; leave out.* {flag}", refusal.stderr)
    assert "copies" in run(*launcher("32MiB", tmp_path / "stats"), *words).stderr
    stats = stats_in(tmp_path / "stats")
    assert 0 < stats["copied_weight_bytes"] == stats["peak_bytes"]


@pytest.mark.parametrize("mode", ["auto", "mmap", "mmap+mlock", "none", "mlock", "dio"])
def test_each_load_mode(debian, model, mode, tmp_path):
    words = complete(debian, model("mixtral"), "-c", 256, "--load-mode", mode)
    done = run(*launcher("4MiB", tmp_path / "stats"), *words, status=None)
    if mode in ("auto", "mmap", "mmap+mlock"):
        assert done.returncode == 0 and stats_in(tmp_path / "stats")["bytes_read"] > 0
    else:
        assert done.returncode != 0 and "pass --load-mode mmap" in done.stderr


def test_weights_outside_the_budget_are_named(each_host, model, tmp_path):
    adapter = seeded.write_lora(tmp_path / "lora.gguf", seeded.QWEN)
    words = complete(each_host, model("qwen3moe"), "-c", 256, "--lora", adapter)
    said = run(*launcher("2MiB"), *words).stderr
    assert len(re.findall("copies the adapter '.*lora.gguf' .* on top of the budget", said)) == 1
    done = run(*launcher("2MiB"), sys.executable, "-c", ENCODER, each_host.lib / "libllama.so")
    assert re.search("copies an encoder .* 8 MiB .* on top of the budget", done.stderr)


def test_a_budget_too_small_names_one_that_does(host, tmp_path):
    shape = replace(seeded.SMALL["deepseek2"], layers=1, heads=128, experts=4)
    command = *host.driver(), seeded.write_model(tmp_path / "wide.gguf", shape), "decode=1"
    done = run(*launcher("1MiB"), *command)
    assert actions(done)[0]["status"] < 0
    enough = re.search(r"too small for 'blk.0.attn_._b.weight'; pass --budget (\w+)", done.stderr)[
        1
    ]
    assert actions(run(*launcher(enough), *command))[0]["status"] == 0


def test_a_context_that_the_host_cuts(each_host, model):
    """A margin larger than any memory makes the model not fit."""
    words = complete(each_host, model("large"), "--fit", "on", "--fit-target", 10**9)
    done = run(*launcher("16MiB"), *words)
    # The older one plans only for GPUs.
    said = re.search("cut the context from 8192 to 4096 tokens.* pass -c 8192", done.stderr)
    assert bool(said) == ("n_ctx = 4096" in done.stderr) == (each_host.name == "9222")
    assert "cut the context" not in run(*launcher("16MiB"), *words, "-c", 8192).stderr
    assert "cut the context" not in run(*launcher("16MiB"), *words, "-c", 512).stderr


def test_a_model_larger_than_the_cgroup(host, model, within_256_mib, tmp_path):
    path = shutil.copy(model("large"), tmp_path)
    hosts.drop_from_page_cache(path)
    work = "context=1024", "prompt=600", "decode=4"
    done = run(*within_256_mib, *launcher(stats=tmp_path / "stats"), *host.driver(), path, *work)
    assert [action["status"] for action in actions(done)] == [0, 0]
    stats = stats_in(tmp_path / "stats")
    assert 64 * MIB < stats["peak_bytes"] <= stats["budget_bytes"] < 256 * MIB < stats["bytes_read"]


def test_copies_larger_than_the_cgroup_are_refused(host, model, within_256_mib):
    words = complete(host, model("large"), "-c", 256, "--no-mmap")
    refusal = run(*within_256_mib, LAUNCHER, *words, status=1)
    assert re.search("do not fit the budget of .*; leave out --no-mmap", refusal.stderr)


def test_refused_copies_take_none_of_the_budget(host, model, tmp_path):
    words = *host.tool("llama-bench"), "-m", model("mixtral"), "-p", 0, "-n", 1, "-r", 1, "-t", 1
    done = run(*launcher("2MiB", tmp_path / "stats"), *words, "--mmap", "1,0", status=1)
    assert "do not fit the budget" in done.stderr
    assert 0 < stats_in(tmp_path / "stats")["peak_bytes"] <= 2 * MIB


def test_a_budget_larger_than_the_cgroup(host, model, within_256_mib):
    def warns(budget, name):
        words = *launcher(budget), *host.driver(), model(name), "decode=1"
        return "pass a smaller --budget" in run(*within_256_mib, *words, status=None).stderr

    assert warns("1GiB", "large")
    assert not warns("32MiB", "large") and not warns("1GiB", "dense")
