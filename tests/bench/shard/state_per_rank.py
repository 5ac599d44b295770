"""Trains the real GPT-2 on 1, 2 and 4 ranks, and prints how the memory of a rank falls."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
import harness as h

TEXT = Path(__file__).resolve().parents[3] / "LICENSE"


def main():
    parser = h.parser(__doc__)
    parser.add_argument("--model", type=Path, required=True)
    args = parser.parse_args()
    train = [args.build / "spillway-gpt2", "train", "--model", args.model, "--text", TEXT, "--json"]
    train += ["--budget", "unlimited", "--batch", 4, "--tokens", 8, "--steps", 2]
    reports = {ranks: h.run_json(*h.MPIRUN, "-n", ranks, *train) for ranks in (1, 2, 4)}
    rows = [["ranks", "highest peak, MiB", "times ranks, over one rank's", "MiB read by rank 0"]]
    for ranks, report in reports.items():
        peak = max(report["rank_peak_bytes"])
        share = h.at_most(peak * ranks / reports[1]["peak_bytes"], 1.1)
        rows.append(
            [str(ranks), f"{peak / h.MIB:.0f}", share, f"{report['bytes_read'] / h.MIB:.0f}"]
        )
    h.print_table("State for each rank", rows)


if __name__ == "__main__":
    main()
