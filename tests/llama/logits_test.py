"""The logits are those of the stock run with --no-repack, bit for bit."""

import hashlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import hosts
import numpy as np
import pytest
import seeded
from hosts import MIB, actions, launcher, run

# A long prompt goes to BLAS, where the host has it, and a short one to the CPU's kernels.
WORK = "all_logits=1", "prompt=33", "prompt=3", "decode=3"


def logits_in(folder):
    files = sorted(folder.glob("logits?"))
    values = [np.fromfile(file, np.float32) for file in files]
    assert values and all(np.isfinite(each).all() and each.std() > 0 for each in values)
    for file in files:
        file.unlink()
    # A digest, since pytest takes minutes to show how two long strings differ.
    return hashlib.sha256(b"".join(each.tobytes() for each in values)).hexdigest()


def check_same(host, path, folder, budgets, *work, stock=(), env=None):
    """Returns the last run, and its statistics."""
    command = [*host.driver(), path, f"logits={folder}/logits", *work]
    run(*command, "repack=0", *stock, env=env)
    expected = logits_in(folder)
    for budget in budgets:
        done = run(*launcher(budget * MIB, folder / "stats"), *command, env=env)
        stats = json.loads((folder / "stats").read_text())
        assert logits_in(folder) == expected, f"in {budget} MiB"
        assert 0 < stats["peak_bytes"] <= stats["budget_bytes"] == budget * MIB
        assert stats["bytes_read"] > 0 and stats["failed_passes"] == 0
    return done, stats


@pytest.mark.parametrize("name", seeded.SMALL)
def test_seeded_models(each_host, model, name, tmp_path):
    _, stats = check_same(each_host, model(name), tmp_path, [1, 4, 64], *WORK, "threads=2")
    assert (stats["expert_hit_rate"] is None) == (name == "dense")
    assert stats["bytes_read"] < 1.1 * model(name).stat().st_size


def test_smollm2(each_host, model, tmp_path):
    check_same(each_host, model("smollm2"), tmp_path, [4, 34, 256], *WORK)


@pytest.mark.parametrize("name", seeded.SMALL)
def test_avx_kernels_and_repacking(debian, model, name, tmp_path):
    check_same(debian, model(name), tmp_path, [1, 4], *WORK)


def test_one_expert_twice(each_host, model, tmp_path):
    routes = tmp_path / "routes"
    work = "twice=1", f"routes={routes}", *WORK
    check_same(each_host, model("qwen3moe"), tmp_path, [1, 8], *work)
    chosen = routes.read_text().split()
    assert chosen and chosen[0::4] == chosen[2::4] != chosen[1::4]


def test_lora(each_host, model, tmp_path):
    adapter = seeded.write_lora(tmp_path / "lora.gguf", seeded.QWEN)
    check_same(each_host, model("qwen3moe"), tmp_path, [2], f"lora={adapter}", *WORK)
    with pytest.raises(AssertionError, match="in 2 MiB"):
        check_same(
            each_host, model("qwen3moe"), tmp_path, [2], f"lora={adapter}", *WORK, stock=["lora="]
        )


def test_split_files_with_odd_names(each_host, model, tmp_path):
    stem = tmp_path / "a b\né"
    run(*each_host.tool("llama-gguf-split"), "--split-max-tensors", 15, model("mixtral"), stem)
    check_same(each_host, f"{stem}-00001-of-00003.gguf", tmp_path, [2], *WORK)


def test_contexts_on_threads_with_slots(each_host, model, tmp_path):
    work = "contexts=6", "slots=3", "context=768", "prompt=5", "decode=6"
    check_same(each_host, model("qwen3moe"), tmp_path, [1, 8], *work)


def test_a_model_is_freed_and_loaded_again(each_host, model, tmp_path):
    work = "decode=2", "reload=1", "decode=2"
    done, stats = check_same(each_host, model("dense"), tmp_path, [64], *work)
    assert stats["peak_bytes"] < 0.75 * stats["bytes_read"]


def test_a_pass_reads_each_weight_once_for_all_slots(host, model):
    def read_by(slots):
        work = f"slots={slots}", "context=1024", "decode=4", "decode=8"
        first, second = actions(run(*launcher("2MiB"), *host.driver(), model("dense"), *work))
        return second["bytes_read"] - first["bytes_read"]

    assert 0 < read_by(4) < 1.2 * read_by(1)


def test_a_long_prompt_does_not_flush_the_experts(host, model):
    def hit_rate(*between):
        work = "context=2304", "decode=96", *between, "decode=12"
        *_, before, after = actions(run(*launcher("16MiB"), *host.driver(), model("routed"), *work))
        hits, uses = (after[name] - before[name] for name in ("expert_hits", "expert_uses"))
        return hits / uses

    usual = hit_rate()
    assert 0.5 < usual < 0.95
    assert hit_rate("prompt=2000") > usual - 0.08


def test_experts_on_the_host_beside_a_gpu(host, model, tmp_path):
    """Mesa's software Vulkan stands in for the GPU."""
    drivers = list(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))
    env = {"GGML_VK_VISIBLE_DEVICES": "0", "VK_DRIVER_FILES": ":".join(map(str, drivers))}
    env["XDG_CACHE_HOME"] = str(tmp_path)
    if (
        "Vulkan0"
        not in run(*host.tool("llama-bench"), "--list-devices", env=env, status=None).stdout
    ):
        pytest.skip("this machine has no software Vulkan that llama.cpp takes")
    path = model("mixtral")
    work = "gpu_layers=99", "cpu_moe=1", "prompt=40", "decode=1"
    done, stats = check_same(host, path, tmp_path, [2], *work, env=env)
    assert "--no-op-offload" in done.stderr
    assert stats["gpu_weight_bytes"] > 0 and stats["bytes_read"] > path.stat().st_size / 2


def test_a_read_error_fails_one_call(each_host, model, tmp_path):
    path = shutil.copy(model("qwen3moe"), tmp_path)
    command = [*each_host.driver(), path, f"logits={tmp_path}/logits"]
    run(*command, "repack=0", "decode=2", "decode=1")
    expected = logits_in(tmp_path)

    work = "decode=2", "wait=1", "decode=1", "wait=1", "decode=1"
    words = [str(word) for word in (*launcher("1MiB"), *command, *work)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with open(tmp_path / "log", "w") as log, subprocess.Popen(words, stderr=log, **pipes) as driver:

        def next_status():
            print(file=driver.stdin, flush=True)
            driver.stdout.readline()
            return json.loads(driver.stdout.readline())["status"]

        driver.stdout.readline()
        with hosts.cut_short(path):
            assert next_status() < 0
        assert next_status() == 0
    assert driver.returncode == 0 and logits_in(tmp_path) == expected
    assert f"{path}" in (tmp_path / "log").read_text().partition("this request fails")[2]


def test_a_model_that_is_replaced_before_its_first_use(host, model, tmp_path):
    path = shutil.copy(model("mixtral"), tmp_path)
    command = [*host.driver(), path, f"logits={tmp_path}/logits", "decode=0", "wait=1", "decode=2"]
    run(*command, "repack=0")
    expected = logits_in(tmp_path)
    words = [str(word) for word in (*launcher("2MiB"), *command)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(words, **pipes) as driver:
        driver.stdout.readline()
        os.replace(seeded.write_model(tmp_path / "other", seeded.SMALL["mixtral"], seed=1), path)
        driver.communicate(b"\n")
    assert logits_in(tmp_path) == expected


def test_a_program_that_embeds_it(each_host, model, tmp_path):
    ours = ["-DEMBEDS_SPILLWAY", hosts.BUILD / "libspillway-llama.so", f"-Wl,-rpath,{hosts.BUILD}"]
    work = model("gpt-oss"), f"logits={tmp_path}/logits", *WORK
    run(*each_host.driver(), *work, "repack=0")
    expected = logits_in(tmp_path)
    embedding = each_host.driver("embedding", before=ours)
    for budget in 2 * MIB, 0:
        last = actions(run(*embedding, *work, f"embed={budget}"))[-1]
        assert logits_in(tmp_path) == expected
        assert (
            0 < last["peak_bytes"] <= (budget or last["budget_bytes"]) and last["expert_uses"] > 0
        )
    assert "too small" in run(*embedding, *work, "embed=5", status=6).stderr
    misordered = each_host.driver("misordered", after=ours)
    assert "before -lllama" in run(*misordered, *work, "embed=0", status=6).stderr


def test_the_header_is_c():
    header = hosts.ROOT / "examples/llama-cpp/include/spillway-llama.h"
    run("cc", "-std=c99", "-Wall", "-Wpedantic", "-Werror", "-fsyntax-only", header)
