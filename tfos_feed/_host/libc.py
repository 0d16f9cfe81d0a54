"""Calls into Linux's C library. Elsewhere most do nothing, and process groups and sockets have to do."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MFD_CLOEXEC = 1


def _call(name: str, *arguments: int | bytes) -> int:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        return int(function(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))
    return -1


def anonymous_file() -> int | None:
    """A descriptor of a file in memory, if one can be had. Conda's Pythons have no `os.memfd_create`."""
    descriptor = _call("memfd_create", b"tfos_feed", _MFD_CLOEXEC)
    return descriptor if descriptor >= 0 else None


def adopt_orphans() -> None:
    _call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def name_process(name: str) -> None:
    _call("prctl", _PR_SET_NAME, name.encode(), 0, 0, 0)


def cores() -> int:
    """How many this thread may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def reuse_freed_memory(one_arena: bool = False) -> None:
    """Faulting a fresh page in costs more than all else that is done with its bytes.

    These are the values at which glibc's own tuning ends. One arena keeps a thread for each feeder
    from holding that much each.
    """
    _call("mallopt", _M_MMAP_THRESHOLD, 32 << 20)
    _call("mallopt", _M_TRIM_THRESHOLD, 64 << 20)
    if one_arena:
        _call("mallopt", _M_ARENA_MAX, 1)


def fail_at_exit() -> None:
    """Makes the exit code 1, once Python has finished. An `atexit` function of Python's has no say in it."""
    library = ctypes.CDLL(None)
    library["__cxa_atexit"](library._exit, ctypes.c_void_p(1), None)
