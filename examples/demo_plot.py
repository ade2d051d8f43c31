"""The plot that the demo saves."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

MOST_NAMED_CLASSES = 40


@dataclass
class Result:
    class_shares: np.ndarray
    class_accuracies: np.ndarray
    rates: list[float]


def save_plot(results: dict[str, Result], class_names: list[str], path: Path) -> None:
    figure = Figure(figsize=(13, 4), layout="constrained")
    shares, accuracies, rates = figure.subplots(1, 3)
    classes, width = np.arange(len(class_names)), 0.8 / len(results)
    for index, (name, result) in enumerate(results.items()):
        places = classes + (index - (len(results) - 1) / 2) * width
        shares.bar(places, 100 * result.class_shares, width, label=name)
        accuracies.bar(places, 100 * result.class_accuracies, width)
    rates.stairs(result.rates, baseline=None, color="black")

    shares.set(title="Share of the training draws", xlabel="class", ylabel="%")
    accuracies.set(title="Test accuracy", xlabel="class", ylabel="%", ylim=(0, 100))
    rates.set(title="Learning rate (MultiplicativeLR)", xlabel="epoch", yscale="log")
    shares.legend()
    if len(class_names) <= MOST_NAMED_CLASSES:
        rotation = 90 if max(map(len, class_names)) > 2 else 0
        for axes in (shares, accuracies):
            axes.set_xticks(classes, class_names, rotation=rotation, parse_math=False)
    figure.savefig(path, dpi=110)
