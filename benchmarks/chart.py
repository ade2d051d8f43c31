"""Draws the ratios of layers, suite by suite, and those of whole steps."""

from pathlib import Path

from matplotlib.figure import Figure

from layer_table import LAYOUTS


def draw_ratios(
    points: list[tuple[str, str, float]], means: dict[str, float], label: str, title: str, to: Path
) -> None:
    """A point is a suite, a layout and a ratio."""
    places = {suite: place for place, suite in enumerate(means)}
    figure = Figure(figsize=(8, 1.4 + 0.36 * len(places)), layout="constrained")
    axes = figure.subplots()
    for layout, shift in zip(LAYOUTS, (-0.14, 0.14), strict=True):
        own = [(ratio, places[suite] + shift) for suite, kind, ratio in points if kind == layout]
        if own:
            axes.scatter(*zip(*own, strict=True), s=16, alpha=0.75, label=layout)
    axes.scatter(means.values(), places.values(), 260, "black", marker="|", label="geometric mean")
    axes.axvline(1, color="gray", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(list(places.values()), [f"{suite}  {means[suite]:.2f}×" for suite in places])
    axes.invert_yaxis()
    axes.set_xlabel(label)
    axes.set_title(title, fontsize=9)
    axes.grid(axis="x", alpha=0.25)
    axes.legend(loc="upper right", fontsize=8)
    figure.savefig(to, dpi=110)


def draw_steps(speeds: dict[str, float], title: str, to: Path) -> None:
    figure = Figure(figsize=(7, 1.1 + 0.36 * len(speeds)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(speeds), list(speeds.values()), height=0.6)
    axes.bar_label(bars, [f" {speed:.2f}×" for speed in speeds.values()], fontweight="bold")
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed of a training step after compile. The best stock PyTorch is 1×")
    axes.set_title(title, fontsize=9)
    figure.savefig(to, dpi=110)
