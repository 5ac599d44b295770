"""Runs spillway-gpt2, and reads and writes f32 safetensors with the standard library alone."""

import json
import os
import struct
import subprocess
import tempfile
from array import array
from dataclasses import dataclass


@dataclass
class Run:
    status: int
    out: str
    err: str
    resident_bytes: int

    def report(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def run(program, *words):
    """Through GNU time, since a child's own peak starts from that of the process it forked from."""
    with tempfile.NamedTemporaryFile("r") as peak:
        command = ["time", "-q", "-f", "%M", "-o", peak.name, program, *words]
        done = subprocess.run(list(map(str, command)), capture_output=True, check=False)
        text = [stream.decode(errors="replace") for stream in (done.stdout, done.stderr)]
        return Run(done.returncode, *text, int(peak.read()) * 1024)


def generate(program, model, budget, ids, new_tokens, *flags):
    prompt = ("--prompt", ids) if isinstance(ids, str) else ("--ids", ",".join(map(str, ids)))
    words = "--model", model, "--budget", budget, *prompt, "--new-tokens", new_tokens, *flags
    return run(program, "generate", *words)


def backends(program, model):
    """Those that this machine allows."""
    if generate(program, model, "unlimited", [0], 0, "--backend", "io_uring").status == 0:
        return ["io_uring", "threads"]
    print("SKIPPED: the io_uring backend is not available here")
    return ["threads"]


def read_tensors(path):
    """Return {name: (shape, values)}."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name: (
            entry["shape"],
            array("f", data[slice(*(start + at for at in entry["data_offsets"]))]),
        )
        for name, entry in json.loads(data[8:start]).items()
        if name != "__metadata__"
    }


def encoded(values, dtype):
    """bf16 cuts the low bits off."""
    if dtype == "F16":
        return struct.pack(f"<{len(values)}e", *values)
    return array("H", values.tobytes())[1::2].tobytes() if dtype == "BF16" else values.tobytes()


def write_tensors(path, tensors, dtype="F32"):
    header, data = {}, b""
    for name, (shape, values) in tensors.items():
        begin = len(data)
        data += encoded(values, dtype)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, len(data)]}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def test_data(default):
    return os.environ.get("SPILLWAY_TEST_DATA", default)
