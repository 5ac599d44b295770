"""Compares DTensor and the tree utilities with PyTorch's on gloo, and with bare MPI or memcpy."""

import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
import harness as h

PEER = Path(__file__).with_name("tensors_peer.py")
MODELS = {"small": "1,000 tensors of 4 KiB", "large": "4 tensors of 64 MiB", "gpt2": "GPT-2"}


def main():
    parser = h.parser(__doc__)
    parser.set_defaults(rounds=3)
    args = parser.parse_args()
    for model, title in MODELS.items():
        contenders = {
            "ours": partial(h.run_json, *h.MPIRUN, "-n", 2, args.build / "bench-tensors", model),
            "peer": partial(h.run_json, sys.executable, PEER, model, env=h.HUGE_PAGES),
        }
        ours, peer = h.interleaved_medians(contenders, args.rounds).values()
        rows = [["", "ms", "PyTorch", "bare", "times PyTorch's speed", "of bare speed", "target"]]
        for name, peer_ms in peer.items():
            ms, bare_ms = ours[name], ours.get(f"bare {name}", 0)
            figures = [ms, peer_ms, bare_ms, peer_ms / ms, bare_ms / ms]
            met = peer_ms / ms >= 2 or bare_ms / ms >= 0.9
            cells = [f"{figure:.4g}" if figure else "" for figure in figures]
            rows.append([name, *cells, "met" if met else "MISSED"])
        h.print_table(f"{title} on 2 ranks (target: twice PyTorch, or 0.9 of bare)", rows)


if __name__ == "__main__":
    main()
