"""The checkpoint folder's format.

epoch-000003/state.npz       the named items: see _worker/checkpoints/items.py
epoch-000003/manifest.json   a Manifest, with "format"
epoch-000003-step-000000120/ the same, 120 steps later
stream/                      Spark's own record of a stream's offsets
finished.json                there once a run has ended well
attempt.json                 which attempt of a YARN application has begun the run
.claim-*                     there while a job uses the folder
"""

import base64
import dataclasses
import hashlib
import json
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tfos_feed._core.messages import PartitionDigest, ShuffleKey

FORMAT = 3
KEEP = 3
STATE, MANIFEST, FINISHED, CLAIM = "state.npz", "manifest.json", "finished.json", ".claim-"
ATTEMPT, STREAM = "attempt.json", "stream"

Moment = tuple[int, int]  # The epochs that are done, and the steps of the next.

_LASTING = re.compile(r"permission denied|AccessControlException|is a file", re.IGNORECASE)


class NewerFormatError(ValueError):
    pass


class StorageError(OSError):
    """The checkpoints' storage has failed in a way that may pass."""


def may_pass(error: OSError) -> bool:
    """A broken link is the effect of another failure, and not the storage's."""
    return not (type(error).__name__ == "LinkError" or _LASTING.search(str(error)))


@dataclass(frozen=True)
class Rest:
    """What is left of a pass: all but the first `rows` of a shuffle, or else all but the rows that are `done`."""

    shuffle: ShuffleKey | None
    rows: int
    done: Mapping[int, bytes]
    partitions: int | None
    marks: Mapping[int, PartitionDigest]
    exact: bool
    global_batch: int

    def to_fields(self) -> dict[str, Any]:
        done = {partition: base64.b64encode(bitmap).decode() for partition, bitmap in self.done.items()}
        marks = {partition: dataclasses.astuple(mark) for partition, mark in self.marks.items()}
        return vars(self) | {"shuffle": self.shuffle and vars(self.shuffle), "done": done, "marks": marks}

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Rest":
        done = {int(partition): base64.b64decode(text) for partition, text in fields["done"].items()}
        for bitmap in done.values():
            zlib.decompress(bitmap)
        marks = {int(partition): PartitionDigest(*mark) for partition, mark in fields["marks"].items()}
        shuffle = fields["shuffle"] and ShuffleKey(**fields["shuffle"])
        return dataclasses.replace(cls(**fields), shuffle=shuffle, done=done, marks=marks)


@dataclass(frozen=True)
class Manifest:
    epoch: int  # How many epochs are done.
    arguments: str  # The fingerprint of `tf_args`.
    sha256: str  # Of the state.
    cursor: int  # Where the dealing of tail rows goes on, so that a resumed run gets the same batches.
    passes: int  # How many passes are done, which is what a shuffle's key goes by.
    step: int = 0
    rest: Rest | None = None  # Of the pass that was open, if one was.
    starts_over: bool = False  # One was, and which of its rows had been trained on is not known.
    entropy: int | None = None  # Behind the run's shuffles and models that have no seed.
    # For each of the program's earlier phases, the epoch of its last checkpoint: 0 if it had none, and None if the
    # next phase's checkpoints are of the same variables. Formats 1 and 2 know no phases.
    earlier: tuple[int | None, ...] | None = None
    first_epoch: int = 0  # What a stream's earlier runs have added to `epoch`.
    micro_batch: str | None = None  # Of a stream, the last that was trained on to its end, or "".

    @property
    def moment(self) -> Moment:
        return self.epoch, self.step

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **vars(self), "rest": self.rest and self.rest.to_fields()})

    @classmethod
    def from_json(cls, text: bytes) -> "Manifest | None":
        """None if it is damaged."""
        try:
            fields = json.loads(text)
            if (number := fields.pop("format")) <= FORMAT:
                fields = fields if number == FORMAT else _as_format_3(fields)
                counts = {name: int(fields[name]) for name in ("epoch", "cursor", "passes", "step")}
                rest, earlier = fields["rest"] and Rest.from_fields(fields["rest"]), fields["earlier"]
                return cls(
                    **fields | counts | {"rest": rest, "earlier": None if earlier is None else tuple(earlier)}
                )
        except (ValueError, LookupError, TypeError, AttributeError, zlib.error):
            return None
        raise NewerFormatError(f"has format {number}, and this tfos_feed reads up to {FORMAT}")


@dataclass(frozen=True)
class Found:
    """What an attempt finds in the folder."""

    root: str
    arguments: str  # The fingerprint of this run's `tf_args`.
    newest: Manifest | None
    has_finished: bool  # That checkpoint is the last of a run that ended well.


def _as_format_3(fields: dict[str, Any]) -> dict[str, Any]:
    fields = {"passes": fields["epoch"], "step": 0, "rest": None, "earlier": None} | fields
    if rest := fields["rest"]:
        # Their checksums were of pickles and of Arrow's buffers, so only the numbers of rows can be compared.
        rest["marks"] = {
            partition: [rows, None, last] for partition, (rows, _, last) in rest["marks"].items()
        }
    return fields | {"starts_over": bool(fields["step"]) and not rest}


def to_delete(moments: Iterable[Moment], saved: Manifest) -> list[Moment]:
    """Once that checkpoint is stored. Those that its earlier phases end with are needed to resume it."""
    older = sorted((moment for moment in moments if moment <= saved.moment), reverse=True)
    return [(epoch, step) for epoch, step in older[KEEP:] if step or epoch not in (saved.earlier or ())]


def is_same_run(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether an earlier attempt of this application had come to the same call of `TFCluster.run`."""
    return before.get("attempt") != now["attempt"] and all(
        before.get(k) == now[k] for k in ("application", "call")
    )


def folder_name(epoch: int, step: int = 0) -> str:
    return f"epoch-{epoch:06d}" + (f"-step-{step:09d}" if step else "")


def moment_of(name: str) -> Moment | None:
    match = re.fullmatch(r"epoch-(\d{6,})(?:-step-(\d{9,}))?", name)
    return (int(match[1]), int(match[2] or 0)) if match else None


def fingerprint(tf_args: Any) -> str:
    """The same for equal arguments in any process. Only this hash is stored, as they may hold secrets."""
    return hashlib.sha256(json.dumps(_plain(tf_args, 0)).encode()).hexdigest()


def _plain(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if depth > 20:
        return None
    if isinstance(value, Mapping):
        return sorted(
            ([str(key), _plain(item, depth + 1)] for key, item in value.items()), key=lambda p: p[0]
        )
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(json.dumps(_plain(item, depth + 1)) for item in value)
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), depth + 1)
    if hasattr(value, "__qualname__") or type(value).__module__.startswith("pyspark.core"):
        return getattr(value, "__qualname__", type(value).__name__)
    if getattr(value, "__dict__", None):
        return _plain(vars(value), depth + 1)
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
