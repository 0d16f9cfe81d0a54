"""The checkpoint folder's format.

epoch-000003/state.npz       the variables: "model_0", ..., and "optimizer_0", ...
epoch-000003/manifest.json   a Manifest, with "format"
finished.json                there once a run has ended well
"""

import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

FORMAT = 1
KEEP = 3
STATE, MANIFEST, FINISHED = "state.npz", "manifest.json", "finished.json"


class NewerFormatError(ValueError):
    pass


@dataclass(frozen=True)
class Manifest:
    epoch: int  # How many epochs are done.
    arguments: str  # The fingerprint of `tf_args`.
    sha256: str  # Of the state.
    cursor: int  # Where the dealing of tail rows goes on, so that a resumed run gets the same batches.

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, indent=2)

    @classmethod
    def from_json(cls, text: bytes) -> "Manifest":
        """Raises ValueError, KeyError or TypeError if it is damaged."""
        fields = json.loads(text)
        if fields["format"] > FORMAT:
            raise NewerFormatError(f"has format {fields['format']}, and this tfos_feed reads up to {FORMAT}")
        return cls(int(fields["epoch"]), fields["arguments"], fields["sha256"], int(fields["cursor"]))


def folder_name(epoch: int) -> str:
    return f"epoch-{epoch:06d}"


def epoch_of(name: str) -> int | None:
    match = re.fullmatch(r"epoch-(\d{6,})", name)
    return int(match[1]) if match else None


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
