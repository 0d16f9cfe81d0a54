"""Which warm interpreter may serve a worker: one that has read, as it imported Keras, what the worker would."""

import hmac
import json
from collections.abc import Mapping
from typing import NamedTuple

# They differ from one cluster to the next, and no import reads them.
_OWN_VARIABLES = ("TF_CONFIG",)


class Choice(NamedTuple):
    address: str  # Of an abstract Unix socket.
    family: str  # The same for the interpreters that could take one another's place, on one executor's GPUs.
    shared: dict[str, str]  # The interpreter's environment.
    own: dict[str, str]  # What the worker adds to it.


def choose(key: bytes, executor_pid: int, python: str, folder: str, environment: Mapping[str, str]) -> Choice:
    """The names are signed with the application's key, as anyone on the host can list them."""

    def signed(*facts: object) -> str:
        return hmac.new(key, json.dumps(facts, sort_keys=True).encode(), "sha256").hexdigest()[:32]

    own = {name: value for name, value in environment.items() if name in _OWN_VARIABLES}
    shared = {name: value for name, value in environment.items() if name not in own}
    address = f"\0tfos_feed-warm-{signed(executor_pid, python, folder, shared)}"
    return Choice(address, signed(executor_pid, shared.get("CUDA_VISIBLE_DEVICES")), shared, own)
