"""Fine-tunes the real GPT-2 in 256 MiB, and checks the result with transformers and safetensors."""

import argparse
import filecmp
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MIB = 1 << 20
BUDGET = 256 * MIB
SEQUENCES, TOKENS, STEPS, RATE, CLIP = 4, 256, 2, 1e-4, 1.0
TEXT = Path(__file__).resolve().parents[3] / "LICENSE"


def check(passed, claim):
    print(f"{'ok' if passed else 'FAILED'}: {claim}", flush=True)
    if not passed:
        sys.exit(1)


def train(options, steps, *flags):
    """Returns the losses and the peak resident bytes."""
    command = [options.program, "train", f"--model={options.model}", f"--text={TEXT}", "--json"]
    command += [f"--batch={SEQUENCES}", f"--tokens={TOKENS}", f"--lr={RATE}", f"--clip={CLIP}"]
    process = subprocess.Popen([*command, f"--steps={steps}", *flags], stdout=subprocess.PIPE)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    check(status == 0, f"train --steps={steps} {' '.join(flags)}")
    return json.loads(output)["losses"], usage.ru_maxrss * 1024


def newest_state(folder):
    return max(folder.glob("state/checkpoint-*/*.safetensors"))


def check_runs(options, scratch):
    limited = [f"--budget={BUDGET}", f"--swap-dir={scratch}"]
    free, tight, cut = scratch / "free", scratch / "tight", scratch / "cut"
    with ThreadPoolExecutor(2) as pool:
        runs = [
            pool.submit(train, options, 1, *limited, f"--save={cut}"),
            pool.submit(train, options, STEPS, *limited, f"--save={tight}"),
            pool.submit(train, options, STEPS, "--budget=unlimited", f"--save={free}"),
        ]
        before, first_peak = runs[0].result()
        resumed = pool.submit(train, options, STEPS, *limited, f"--save={cut}", f"--resume={cut}")
    losses, peak = runs[1].result()
    expected, _ = runs[2].result()
    after, second_peak = resumed.result()

    peak = max(peak, first_peak, second_peak)
    check(peak <= BUDGET + 96 * MIB, f"peak resident memory is {peak / MIB:.0f} MiB, of 256 + 96")
    check(losses == before + after == expected, f"every run's losses are {expected}")
    weights = Path("model", "model.safetensors")
    for run in [tight, cut]:
        same = filecmp.cmp(free / weights, run / weights, shallow=False)
        same = same and filecmp.cmp(newest_state(free), newest_state(run), shallow=False)
        check(same, f"the weights and moments of '{run.name}' have the bits of the unlimited run")
    return tight, losses


def check_with_peers(options, saved, losses):
    # Imported late, because a child's peak memory counts what its parent had when it forked.
    import torch
    from safetensors import safe_open
    from transformers import AutoTokenizer, GPT2LMHeadModel

    ours, loading = GPT2LMHeadModel.from_pretrained(saved / "model", output_loading_info=True)
    check(not any(loading.values()), "transformers loads every weight, and finds no other")
    with safe_open(newest_state(saved), "pt") as state:
        name = next(name for name in list(state.keys()) if name.endswith("wte.weight"))
        same = torch.equal(state.get_tensor(name), ours.transformer.wte.weight)
        check(same and state.get_tensor(f"{name}.exp_avg").any(), "safetensors reads the state")

    ids = AutoTokenizer.from_pretrained(saved / "model")(TEXT.read_text(), verbose=False).input_ids
    batches = torch.tensor(ids * STEPS)[: STEPS * SEQUENCES * TOKENS].view(STEPS, SEQUENCES, TOKENS)
    theirs = GPT2LMHeadModel.from_pretrained(options.model).eval()
    optimizer = torch.optim.AdamW(theirs.parameters(), lr=RATE)
    for batch, expected in zip(batches, losses, strict=True):
        loss = theirs(batch, labels=batch).loss
        check(abs(loss.item() - expected) < 1e-3, f"PyTorch's loss is {loss.item():.6f}")
        loss.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        probe = batches[0, :1]
        a, b = (model(probe, labels=probe).loss.item() for model in [ours, theirs])
    check(abs(a - b) < 1e-3, f"the saved model's loss is {a:.6f}, and that of PyTorch's {b:.6f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ["--program", "--model", "--dir"]:
        parser.add_argument(flag, type=Path, required=True)
    options = parser.parse_args()
    options.dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.dir) as scratch:
        check_with_peers(options, *check_runs(options, Path(scratch)))


if __name__ == "__main__":
    main()
