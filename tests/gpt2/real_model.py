"""The real GPT-2 in 64 MiB, against transformers and against itself with no limit."""

import argparse
import re
from functools import partial
from pathlib import Path

import harness
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer, GPT2LMHeadModel

MIB = 1 << 20
# Over 128 tokens with no repeat. On repeated text PyTorch's own f32 logits can lie 1e-3 from its
# f64 ones, which leaves no room for a comparison.
TEXT = (
    "A spillway carries the water that a reservoir cannot hold. When the river rises, the excess "
    "runs over a crest and down a channel, so that the dam itself is never overtopped. Engineers "
    "size it for the worst flood they can foresee, and then add a margin for the one they cannot. "
    "Some are plain concrete lips with no moving parts, while others have steel gates that crews "
    "can raise ahead of a storm. At the bottom, a deep basin takes the energy out of the falling "
    "water before it can dig away the riverbed. Most years none of this is needed, and visitors "
    "see only a dry ramp with weeds growing in its cracks and swallows nesting under the bridge. "
)


def check(what, condition, detail=""):
    print(f"{'ok' if condition else 'FAILED'}: {what} {detail}", flush=True)
    if not condition:
        raise SystemExit(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--program", "--model", "--dir"):
        parser.add_argument(name, type=Path, required=True)
    args = parser.parse_args()
    generate = partial(harness.generate, args.program, args.model)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = GPT2LMHeadModel.from_pretrained(args.model).eval()

    def greedy(ids, count):
        cache, fed, chosen = None, torch.tensor([ids]), []
        for _ in range(count):
            out = model(fed, past_key_values=cache)
            cache, fed = out.past_key_values, out.logits[:, -1:].argmax(-1)
            chosen.append(int(fed))
        return chosen

    ids = tokenizer.encode(TEXT * 20)
    prompt, path = ids[:128], args.dir / "logits.safetensors"
    free = generate("unlimited", prompt, 32, "--json", "--logits", path).report()
    bits = path.read_bytes()
    error = float((load_file(path)["logits"] - model(torch.tensor([prompt])).logits[0]).abs().max())
    check("logits within 1e-3 of transformers'", error < 1e-3, f"({error:.1e})")
    check("the same 32 tokens as transformers", free["ids"] == greedy(prompt, 32))

    for backend in harness.backends(args.program, args.model):
        flags = "--json", "--logits", path, "--backend", backend, "--swap-dir", args.dir
        done = generate("64MiB", prompt, 32, *flags)
        report = done.report()
        same = report["ids"] == free["ids"] and path.read_bytes() == bits
        check(f"{backend}: the same bits in 64 MiB", same and report["peak_bytes"] <= 64 * MIB)
        resident = done.resident_bytes / MIB
        check(f"{backend}: at most 112 MiB resident", resident <= 112, f"({resident:.0f} MiB)")

    report = generate("64MiB", prompt, 2, "--json").report()
    check("no swap folder is needed, so no weight is written", report["ids"] == free["ids"][:2])
    text = "Café owners in 東京 say:"
    streamed = generate("64MiB", text, 8).out
    check(
        "text in, text out",
        streamed == text + tokenizer.decode(greedy(tokenizer.encode(text), 8)) + "\n",
    )

    refusal = generate("64MiB", ids[:900], 3, "--json")
    check(
        "a long context is told what would do", re.search(r"--budget \d+MiB would do", refusal.err)
    )
    done = generate("64MiB", ids[:900], 3, "--json", "--swap-dir", args.dir)
    spilled = done.report()["bytes_written"] > 0 and done.resident_bytes <= 112 * MIB
    check("a long context spills", spilled and done.report()["ids"] == greedy(ids[:900], 3))


if __name__ == "__main__":
    with torch.no_grad():
        main()
