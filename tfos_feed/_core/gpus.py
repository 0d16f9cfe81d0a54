"""Which node gets which GPUs.

A GPU goes by several names: Spark's address, an index in its container, an entry of CUDA_VISIBLE_DEVICES. Only its
UUID is the same for everyone, so that is what tells two apart. Hosts do not: two containers on one machine have other
addresses. A GPU that MIG has cut into *slices* can be used only through those, and by each process only through one.
"""

import re
from collections.abc import Sequence

from tfos_feed._core.messages import GpuView, Offer

Gpus = tuple[str, ...]  # As CUDA_VISIBLE_DEVICES takes them.

_WHOLE, _SLICE = "GPU-", "MIG-"  # How UUIDs begin.


def of_executor(sight: GpuView, neighbours: Sequence[GpuView] = ()) -> Gpus:
    """The GPUs and slices that an executor may use. Its `neighbours` are on the same host."""
    names = _given(sight, neighbours)
    return tuple(each for name in names for each in _slices(name, sight) or [name])


def slices_in(listing: str) -> tuple[tuple[str, str], ...]:
    """From the output of `nvidia-smi -L`, where each GPU's line is followed by those of its slices."""
    found, gpu = [], ""
    for uuid in re.findall(r"\(UUID: ([^)\s]+)\)", listing):
        if uuid.startswith(_SLICE):
            found.append((gpu, uuid))
        else:
            gpu = uuid
    return tuple(found)


def identity(name: str, host: str, sight: GpuView) -> str:
    """What everyone knows a GPU by. Without nvidia-smi, that is its name on its host."""
    uuid = _uuid(name, sight)
    return uuid if uuid in sight.uuids or uuid.startswith((_WHOLE, _SLICE)) else f"{name} on {host}"


def _slices(name: str, sight: GpuView) -> list[str]:
    return [uuid for gpu, uuid in sight.slices if gpu == _uuid(name, sight)]


def _given(sight: GpuView, neighbours: Sequence[GpuView]) -> Gpus:
    if sight.addresses is None:
        return sight.uuids if sight.listed is None else sight.listed
    if sight.listed is None:
        return tuple(_uuid(address, sight) for address in sight.addresses)
    # Addresses count within the list, unless one of the host's cannot: then they are the list's own entries.
    alike = [each for each in (sight, *neighbours) if each.listed == sight.listed]
    if all(_is_index(address, sight.listed) for each in alike for address in each.addresses or ()):
        return tuple(sight.listed[int(address)] for address in sight.addresses)
    allowed = {_uuid(name, sight) for name in sight.listed}
    return tuple(address for address in sight.addresses if _uuid(address, sight) in allowed)


def place(offers: Sequence[Offer], each: int | None, equal: bool = True) -> list[Gpus] | str:
    """Each node's GPUs, or why there are not enough. No two nodes get the same one.

    `each` is the number that Spark gives a task. Without it nodes get as many as they can, which may be none.
    Those that train together get an `equal` number, as TensorFlow needs that.
    """
    pools = [of_executor(o.sight, [n.sight for n in offers if n.host == o.host]) for o in offers]
    known_as = [
        {name: identity(name, offer.host, offer.sight) for name in pool}
        for offer, pool in zip(offers, pools, strict=True)
    ]
    shares = [
        len(own) // sum(bool({*own.values()} & {*o.values()}) for o in known_as) if own else 0
        for own in known_as
    ]
    if any(name.startswith(_SLICE) for pool in pools for name in pool):
        each, shares = each and 1, [min(share, 1) for share in shares]
    taken: set[str] = set()
    placed = []
    for offer, own, share in zip(offers, known_as, shares, strict=True):
        count = each or (min(shares) if equal else share)
        free = [name for name in own if own[name] not in taken]
        if len(free) < count:
            return _shortage(offer, [name for name in own if name not in free])
        placed.append(tuple(free[:count]))
        taken.update(own[name] for name in placed[-1])
    return placed


def can_use_nccl(workers: Sequence[Gpus]) -> bool:
    """Given the identities of each worker's GPUs. NCCL fails where two workers share a GPU, and on slices."""
    used = [name for names in workers for name in names]
    return all(workers) and len(used) == len(set(used)) and not any(n.startswith(_SLICE) for n in used)


def _is_index(name: str, names: Sequence[str]) -> bool:
    return name.isdecimal() and int(name) < len(names)


def _uuid(name: str, sight: GpuView) -> str:
    if _is_index(name, sight.uuids):
        return sight.uuids[int(name)]
    # CUDA takes the start of a UUID for the whole.
    return next((uuid for uuid in sight.uuids if name.startswith(_WHOLE) and uuid.startswith(name)), name)


def _shortage(offer: Offer, taken: list[str]) -> str:
    sight = offer.sight
    if not taken:
        return (
            f"Spark gave the executor on {offer.host} the GPUs {list(sight.addresses or ())}, which its "
            f"CUDA_VISIBLE_DEVICES={','.join(sight.listed or ())} hides"
        )
    unsure = (
        "" if sight.uuids else " (without nvidia-smi there, GPUs of one address are taken to be the same)"
    )
    return f"GPU {', '.join(taken)} on {offer.host} is taken by another node{unsure}"
