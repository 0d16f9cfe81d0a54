"""Draws the pictures of the docs. The figures come from the tables of performance.md."""

import re
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

HERE = Path(__file__).parent
OURS, LIMIT, PEER, SPARKS = "#1b6ca8", "#c4c9ce", "#d9822b", "#f2f3f4"


def table(heading: str) -> list[dict[str, str]]:
    """The table that has a column with this heading."""
    text = (HERE.parent / "performance.md").read_text()
    [found] = [each for each in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE) if f"| {heading} |" in each]
    head, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in found.splitlines())
    return [dict(zip(head, row, strict=True)) for row in rows]


def bars(axes: Any, rows: list[dict[str, str]], title: str, *series: tuple[str, str, str]) -> None:
    """Each series is a column, its label and its colour."""
    places, height = np.arange(len(rows)), 0.8 / len(series)
    for number, (column, label, colour) in enumerate(series):
        values = [float(row[column].split()[0].replace(",", "")) if row[column] else np.nan for row in rows]
        axes.barh(places + number * height, values, height, label=label, color=colour)
    axes.set_yticks(places + 0.4 - height / 2, [next(iter(row.values())).replace("`", "") for row in rows])
    axes.invert_yaxis()
    axes.set_title(title, loc="left")
    axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=len(series))
    axes.spines[["top", "right"]].set_visible(False)


def benchmarks() -> Figure:
    figure = Figure((9, 7.5), layout="constrained")
    feed, step = figure.subplots(2, height_ratios=[2, 1])
    bars(
        feed,
        table("NumPy (of the limit)"),
        "The feed, in rows a second, on a log scale (more is better)",
        ("Limit", "Spark's bare scan", LIMIT),
        ("NumPy (of the limit)", "tfos-feed", OURS),
        ("TensorFlowOnSpark", "TensorFlowOnSpark", PEER),
    )
    feed.set(xscale="log", xlim=(1e3, None))
    bars(
        step,
        table("Stock strategy"),
        "A training step on two workers, in ms (less is better)",
        ("Limit", "No exchange at all", LIMIT),
        ("Two fed workers (of the limit)", "tfos-feed", OURS),
        ("Stock strategy", "TensorFlow's stock strategy", PEER),
    )
    return figure


def processes() -> Figure:
    figure = Figure((9, 4.6), layout="constrained")
    axes = figure.add_subplot(xlim=(0, 90), ylim=(0, 46))
    axes.axis("off")

    def box(x: float, y: float, width: float, text: str, colour: str) -> None:
        axes.add_patch(Rectangle((x, y), width, 8, facecolor=colour, edgecolor="#555555"))
        axes.text(
            x + width / 2, y + 4, text, ha="center", va="center", color="white" if colour == OURS else "black"
        )

    def arrow(start: tuple[float, float], end: tuple[float, float], style: str = "->") -> None:
        axes.annotate("", end, start, arrowprops={"arrowstyle": style, "color": "#333333"})

    box(1, 37, 88, "The driver: your Spark program, and the coordinator's threads", SPARKS)
    for number, y in enumerate((20, 3)):
        axes.add_patch(Rectangle((29, y - 2), 60, 13, fill=False, edgecolor="#999999", linestyle="--"))
        axes.text(88, y + 9, f"node {number}, under its keeper", ha="right", color="#555555")
        box(1, y, 16, "feeder\n(a Spark task)", SPARKS)
        box(31, y, 24, "supervisor\nthe Manager: feed queue\nand error queue", OURS)
        box(67, y, 20, "worker\nmap_fun(args, ctx)", OURS)
        arrow((55, y + 4), (67, y + 4))
        axes.text(61, y + 5, "get", ha="center")
        for target in (20, 3):
            arrow((17, y + 4), (31, target + 4))
    axes.text(23, 25, "put, join", ha="center")
    arrow((9, 37), (9, 28))
    axes.text(10, 33, "Spark jobs")
    arrow((43, 28), (43, 37), "<->")
    axes.text(44, 33, "each node's heartbeats, output, errors and files")
    arrow((69, 11), (69, 20), "<->")
    axes.text(68, 15.5, "TensorFlow's collectives", ha="right")
    return figure


if __name__ == "__main__":
    matplotlib.rcParams.update({"svg.hashsalt": "tfos-feed", "svg.fonttype": "none", "font.size": 9})
    for draw in benchmarks, processes:
        draw().savefig(HERE / f"{draw.__name__}.svg", metadata={"Date": None, "Creator": None})
