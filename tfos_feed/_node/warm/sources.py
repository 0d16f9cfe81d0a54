"""Whether a fresh interpreter would still import what this one has."""

import importlib
import os
import sys
from collections.abc import Iterable
from importlib.machinery import PathFinder


class Sources:
    """Make it before the imports, and call `remember` after them."""

    def __init__(self) -> None:
        self._asked_for: set[str] = set()  # Also those that were not found: Keras takes what is there.
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        self._asked_for.add(name)

    def remember(self, settings_files: Iterable[str]) -> None:
        sys.meta_path.remove(self)
        self._packages = [name for name in {*self._asked_for, *sys.modules} if "." not in name]
        # Not by `getattr`, which would wake the modules that load lazily.
        namespaces = (
            object.__getattribute__(module, "__dict__")
            for module in list(sys.modules.values())
            if module is not None
        )
        files = (namespace.get("__file__") for namespace in namespaces)
        archives = filter(os.path.isfile, sys.path)
        self._files = [*(file for file in files if isinstance(file, str)), *archives, *settings_files]
        self._before = self._state()

    def have_changed(self) -> bool:
        return self._state() != self._before

    def _state(self) -> list[object]:
        importlib.invalidate_caches()
        specs = map(PathFinder.find_spec, self._packages)
        return [*(spec and spec.origin for spec in specs), *map(_stamp, self._files)]


def _stamp(file: str) -> tuple[int, int] | None:
    try:
        found = os.stat(file)
    except OSError:
        return None
    return found.st_mtime_ns, found.st_size
