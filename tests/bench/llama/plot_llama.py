"""Draws the README's plot of tokens a second against memory."""

import matplotlib.pyplot as plt

TITLES = {"experts": "Experts", "dense": "Dense"}


def draw(path, curves):
    figure, panels = plt.subplots(1, len(curves), figsize=(8, 2.7), layout="constrained")
    for axes, (name, curve) in zip(panels, curves.items()):
        axes.axhline(curve["memory"], color="gray", linestyle=":", label="in memory, --no-repack")
        axes.plot(curve["limits"], curve["ours"], marker="o", label="spillway-llama")
        axes.plot(curve["limits"], curve["mmap"], marker="o", label="llama.cpp's mmap")
        axes.set(xlabel="memory limit, MiB", ylabel="tokens/s", ylim=(0, 1.1 * curve["memory"]))
        axes.set_title(f"{TITLES[name]}, {curve['gb']:.1f} GB")
        axes.set_xticks(curve["limits"], [f"{limit:.0f}" for limit in curve["limits"]])
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].legend(frameon=False, loc="center left", bbox_to_anchor=(0, 0.66))
    figure.savefig(path, dpi=100)
