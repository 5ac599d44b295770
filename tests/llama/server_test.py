"""llama-server on loopback."""

import contextlib
import http.client
import json
import os
import random
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import hosts
from hosts import MIB, launcher

DRAFTING = {
    "8646": ["--draft-p-min", 0],
    "9222": ["--spec-type", "draft-simple", "--spec-draft-p-min", 0],
}


class Server:
    def __init__(self, port):
        self.port = port

    def ask(self, path, body=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as link:
            link.request("POST" if body else "GET", path, body and json.dumps(body))
            answer = link.getresponse()
            return answer.status, json.load(answer)

    def answer(self, prompt, tokens=8, status=200, **more):
        body = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "ignore_eos": True}
        # A seeded model's bytes are no text.
        body["grammar"] = "root ::= [ -~]*"
        got, answer = self.ask("/completion", body | more)
        assert got == status, answer
        return answer

    def complete(self, *words, **more):
        return self.answer(*words, **more).get("content")


@contextlib.contextmanager
def serving(before, host, folder, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        server = Server(free.getsockname()[1])
    words = [*before, *host.tool("llama-server"), "--host", "127.0.0.1", "--port", server.port]
    words = [str(word) for word in (*words, "-t", 1, "--offline", *flags)]
    env = os.environ | {"LLAMA_CACHE": str(folder / "cache"), "HF_HUB_CACHE": str(folder / "cache")}
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(words, stdout=log, stderr=log, env=env)
    try:
        while True:
            assert process.poll() is None, (folder / "log").read_text(errors="replace")[-3000:]
            with contextlib.suppress(ConnectionError):
                if server.ask("/health")[0] == 200:
                    break
            time.sleep(0.02)
        yield server
    finally:
        process.terminate()
        process.wait()
    assert process.returncode == 0


def check_two_slots(host, path, budget, folder):
    prompts = ["The hardest part of building a dam is", "Once upon a time"]

    def texts(before, *flags):
        flags = "-m", path, "-c", 512, "-np", 2, "-fa", "off", *flags
        with serving(before, host, folder, *flags) as server, ThreadPoolExecutor(2) as clients:
            return list(clients.map(lambda i: server.complete(prompts[i], id_slot=i), (0, 1)))

    expected = texts([], "--no-repack")
    assert all(expected) and expected[0] != expected[1]
    assert texts(launcher(budget, folder / "stats")) == expected
    stats = json.loads((folder / "stats").read_text())
    assert stats["peak_bytes"] <= budget < stats["bytes_read"]


def test_two_slots_of_smollm2(each_host, model, tmp_path):
    check_two_slots(each_host, model("smollm2"), 34 * MIB, tmp_path)


def test_two_slots_of_experts(each_host, model, tmp_path):
    check_two_slots(each_host, model("qwen3moe"), 3 * MIB, tmp_path)


def test_a_draft_model(each_host, model, tmp_path):
    def text(before, *flags):
        flags = "-m", model("mixtral"), "-md", model("qwen3moe"), "-td", 1, "-c", 256, *flags
        with serving(before, each_host, tmp_path, *flags, *DRAFTING[each_host.name]) as server:
            answer = server.answer("a b c", 12)
        assert answer["timings"]["draft_n"] > 0
        return answer["content"]

    assert text(launcher("4MiB", tmp_path / "stats")) == text([], "--no-repack")
    stats = json.loads((tmp_path / "stats").read_text())
    assert stats["streamed_weight_bytes"] > 1.5 * model("mixtral").stat().st_size
    assert stats["peak_bytes"] <= 4 * MIB


def test_it_goes_on_after_a_read_error(each_host, model, tmp_path):
    path = shutil.copy(model("mixtral"), tmp_path)
    with serving(launcher("2MiB"), each_host, tmp_path, "-m", path, "-c", 256) as server:
        expected = server.complete("a b", cache_prompt=False)
        with hosts.cut_short(path):
            server.complete("a b", cache_prompt=False, status=500)
        assert server.complete("a b", cache_prompt=False) == expected


def test_the_budget_shrinks_as_the_prompt_cache_fills(host, model, within_256_mib, tmp_path):
    path = model("large")
    hosts.drop_from_page_cache(path)
    before = *within_256_mib, *launcher(stats=tmp_path / "stats")
    choose = random.Random(0)
    with serving(before, host, tmp_path, "-m", path, "-c", 256, "-np", 1) as server:
        for _ in range(100):
            server.complete(choose.choices(range(300, 1000), k=24), tokens=1)
    stats = json.loads((tmp_path / "stats").read_text())
    assert stats["final_budget_bytes"] < stats["peak_bytes"] - 24 * MIB
    assert stats["peak_bytes"] <= stats["budget_bytes"] < 256 * MIB


def test_a_router_s_models_share_the_budget(each_host, model, tmp_path):
    names = "mixtral", "qwen3moe"
    (tmp_path / "models").mkdir()
    for name in names:
        shutil.copy(model(name), tmp_path / "models")

    def texts(before, *flags):
        flags = "--models-dir", tmp_path / "models", "-c", 256, *flags
        with serving(before, each_host, tmp_path, *flags) as server:
            return [
                server.complete("a b c", 24, model=name, cache_prompt=False) for name in 2 * names
            ]

    assert texts(launcher("8MiB", tmp_path / "stats")) == texts([], "--no-repack")
    stats = json.loads((tmp_path / "stats").read_text())
    assert stats["streamed_weight_bytes"] > 24 * MIB
    assert 6 * MIB < stats["peak_bytes"] <= 8 * MIB
