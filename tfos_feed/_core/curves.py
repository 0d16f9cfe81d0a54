"""A fit's logs, as a line of text and as learning curves."""

import math
import numbers
from collections.abc import Mapping, Sequence
from html import escape

Points = list[tuple[int, float]]  # An epoch, counted from 1, and a value.

_WIDTH, _HEIGHT = 340, 200
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 326, 34, 166
_TRAINING, _VALIDATION = "#2a78d6", "#d9700a"
_MOST_DOTS = 30


def line(epoch: int, epochs: int, logs: Mapping[str, object]) -> str:
    """`epoch` counts from 1."""
    values = (f"{name} {float(value):.4g}" for name, value in logs.items() if isinstance(value, numbers.Real))
    return f"epoch {epoch}/{epochs}: {', '.join(values)}"


def by_epoch(history: Mapping[str, Sequence[object]]) -> dict[int, dict[str, object]]:
    """The logs of each epoch, from 1, out of Keras's `history`."""
    logs: dict[int, dict[str, object]] = {}
    for name, values in history.items():
        for epoch, value in enumerate(values, 1):
            logs.setdefault(epoch, {})[name] = value
    return logs


def html(logs: Mapping[int, Mapping[str, object]], epochs: int) -> str:
    """A chart for the loss, and one for each metric, with its validation values beside those of the training."""
    series: dict[str, Points] = {}
    for epoch in sorted(logs):
        for name, value in logs[epoch].items():
            if isinstance(value, numbers.Real) and math.isfinite(value):
                series.setdefault(name, []).append((epoch, float(value)))
    names = [name for name in series if not (name.startswith("val_") and name[4:] in series)]
    names.sort(key=lambda name: name != "loss")
    last = max([epochs, *logs])
    return "".join(_chart(name, series[name], series.get(f"val_{name}", []), last) for name in names)


def _chart(name: str, training: Points, validation: Points, epochs: int) -> str:
    values = [value for _, value in (*training, *validation)]
    low, high = min(values), max(values)

    def x_of(epoch: int) -> float:
        return _LEFT + (_RIGHT - _LEFT) * ((epoch - 1) / (epochs - 1) if epochs > 1 else 0.5)

    def y_of(value: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * ((value - low) / (high - low) if high > low else 0.5)

    parts = [_text(_LEFT, 14, name, 'font-weight="bold"')]
    for value in {low, low / 2 + high / 2, high}:
        parts.append(f'<path d="M{_LEFT} {y_of(value):.1f}H{_RIGHT}" stroke="currentColor" opacity="0.15"/>')
        parts.append(_text(_LEFT - 8, y_of(value) + 4, f"{value:.3g}", 'text-anchor="end"'))
    for epoch in {1, epochs}:
        parts.append(_text(x_of(epoch), _BOTTOM + 18, str(epoch), 'text-anchor="middle"'))
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 4, "epoch", 'text-anchor="middle"'))
    for points, colour, dashes in (training, _TRAINING, "none"), (validation, _VALIDATION, "5 3"):
        places = [(round(x_of(epoch), 1), round(y_of(value), 1)) for epoch, value in points]
        path = " ".join(f"{x},{y}" for x, y in places)
        parts.append(
            f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"/>'
        )
        if len(places) <= _MOST_DOTS:
            parts += [f'<circle cx="{x}" cy="{y}" r="2.5" fill="{colour}"/>' for x, y in places]
    if validation:
        parts.append(_text(_RIGHT - 62, 27, "training", f'text-anchor="end" fill="{_TRAINING}"'))
        parts.append(_text(_RIGHT, 27, "validation", f'text-anchor="end" fill="{_VALIDATION}"'))
    style = 'font-family="sans-serif" font-size="11" fill="currentColor"'
    return f'<svg width="{_WIDTH}" height="{_HEIGHT}" role="img" {style}>{"".join(parts)}</svg>'


def _text(x: float, y: float, text: str, attributes: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(text)}</text>'
