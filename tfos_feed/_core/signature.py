"""What a model takes and gives, and which column goes into which of its inputs."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tfos_feed._core import nest
from tfos_feed._core.nest import Path

ONLY_INPUT = ""  # Stands for the name of a model's one input, whatever that is.
# In the SavedModel of a fitted model; `_ml/graph.py` says what they hold.
INDEX, PYTHON_CALLS = "assets.extra/tfos_feed.json", "assets.extra/python_calls.pickle"

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Spec:
    dtype: str
    shape: Shape | None  # With the batch's axis; None if even the rank is not known.
    ragged_rank: int = 0
    sparse: bool = False
    rounds: bool = False  # Large whole numbers may lose digits in a float, as they do in Keras's own cast.
    # The names and dtypes of its components, where it is taken as those.
    parts: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, Spec]
    outputs: dict[str, Spec]
    input_aliases: dict[str, str] = field(default_factory=dict)
    output_aliases: dict[str, str] = field(default_factory=dict)
    nameless: bool = False  # Nobody has given its one input a name.
    echoes: dict[str, str] = field(default_factory=dict)  # The outputs that are an input, unchanged.


@dataclass(frozen=True)
class Output:
    tensor: str
    form: Literal["plain", "vector", "scalar", "binary"] = "plain"


def bind(signature: Signature, paths: Sequence[Path], spare: bool) -> dict[Path, tuple[str, Spec]] | None:
    """The input for each path: a tensor's name, and the fields below it. With `spare`, some may have none."""
    specs = composed(signature.inputs, {str(path[0]) for path in paths})
    names = signature.input_aliases | {name: name for name in specs}
    if len(specs) == len(paths) == 1 and (signature.nameless or paths[0] == (ONLY_INPUT,)):
        names[nest.dotted(paths[0])] = next(iter(specs))

    def name_for(path: Path) -> str | None:
        candidates = nest.dotted(path), "_".join(map(str, path)), nest.dotted(path[1:] or path)
        return next((names[each] for each in candidates if each in names), None)

    found = {path: name for path in paths if (name := name_for(path)) is not None}
    if sorted(found.values()) != sorted(specs) or (len(found) < len(paths) and not spare):
        return None
    return {path: (name, specs[name]) for path, name in found.items()}


def composed(inputs: Mapping[str, Spec], mapped: Collection[str]) -> dict[str, Spec]:
    """A SavedModel's signature takes a ragged or sparse `x` as the tensors `x`, `x_1`, `x_2` and so on."""
    specs = dict(inputs)
    for name in sorted(inputs):
        further = (f"{name}_{number}" for number in itertools.count(1))
        group = [name, *itertools.takewhile(lambda part: part in specs and part not in mapped, further)]
        first, *rest = (inputs[part] for part in group)
        if name not in specs or not rest or not first.shape:
            continue
        parts = tuple((part, inputs[part].dtype) for part in group)
        if (first.dtype, first.shape[1:], [each.shape for each in rest]) == ("int64", (2,), [(None,), (2,)]):
            specs[name] = Spec(rest[0].dtype, (None, None), sparse=True, parts=parts)
        elif all(each.dtype in ("int32", "int64") and len(each.shape or ()) == 1 for each in rest):
            specs[name] = Spec(first.dtype, (None,) * len(group) + first.shape[1:], len(rest), parts=parts)
        else:
            continue
        for part in group[1:]:
            del specs[part]
    return specs


def fitted(have: tuple[int, ...], want: Shape) -> tuple[int, ...] | None:
    """The shape that a row gets, or None. Flat values take any, and nested ones may be flattened.

    Otherwise a row keeps its axes, and only those of length 1 may come or go.
    """
    if (kept := _with_its_axes(have, want)) is not None:
        return kept
    if have[:1] == (0,) and want[:1] == (None,):
        return tuple(size or 0 for size in want)
    is_flat = len(have) < 2 or (len(have) != len(want) and len(want) - want.count(1) < 2)
    size, known = math.prod(have), math.prod(each for each in want if each is not None)
    if not is_flat or want.count(None) > 1 or not known or (size % known if None in want else size != known):
        return None
    return tuple(size // known if each is None else each for each in want)


def _with_its_axes(have: tuple[int, ...], want: Shape) -> tuple[int, ...] | None:
    if not have and not want:
        return ()
    if (
        have
        and want
        and want[0] in (None, have[0])
        and (rest := _with_its_axes(have[1:], want[1:])) is not None
    ):
        return have[0], *rest
    if len(have) > len(want) and have[0] == 1:
        return _with_its_axes(have[1:], want)
    if len(want) > len(have) and want[0] == 1 and (rest := _with_its_axes(have, want[1:])) is not None:
        return 1, *rest
    return None
