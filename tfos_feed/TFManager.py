"""A Manager of your own: named joinable queues and a dict, shared between processes."""

import threading
from collections.abc import Iterable

from tfos_feed._core.messages import Address
from tfos_feed._wire import queues as _queues
from tfos_feed._wire import transport as _transport
from tfos_feed._wire.queues import Manager

__all__ = ["connect", "start"]

_SILENCE_TIMEOUT = 60.0


def start(authkey: bytes, queues: Iterable[str], mode: str = "local") -> Manager:
    """Serves a Manager from this process: to this host, or with `mode="remote"` to any that has the key."""
    if mode not in ("local", "remote"):
        raise ValueError(f"mode must be 'local' or 'remote', not {mode!r}.")
    key = _key(authkey)
    listener = _transport.bind("127.0.0.1" if mode == "local" else "0.0.0.0", range(1), "mode")
    manager, names = (
        Manager(listener.getsockname(), key, _SILENCE_TIMEOUT),
        _queues.Names(queues, threading.Condition()),
    )
    manager.serve([listener], names, names.queues)
    return manager


def connect(address: Address, authkey: bytes) -> Manager:
    """Raises ConnectionError if there is no Manager with that key at the address."""
    manager = Manager(
        address if isinstance(address, str) else (address[0], address[1]), _key(authkey), _SILENCE_TIMEOUT
    )
    manager.connect()
    return manager


def _key(authkey: bytes) -> bytes:
    if not isinstance(authkey, bytes | bytearray) or not authkey:
        raise TypeError("authkey must be bytes, and not empty.")
    return bytes(authkey)
