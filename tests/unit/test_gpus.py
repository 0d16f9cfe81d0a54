import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfos_feed._core import gpus
from tfos_feed._core.messages import GpuView, Offer


def node(host="a", addresses=None, listed=None, uuids=""):
    """A character for each GPU."""
    return Offer(host, "1", GpuView(addresses and tuple(addresses), listed and tuple(listed), tuple(uuids)))


TABLE = {
    "isolated containers that each call their GPU 0": (
        [node("a", "0", None, u) for u in "XY"],
        1,
        ["X", "Y"],
    ),
    "one real GPU under two numbers": (
        [node("a", "0", None, "Y"), node("a", "1", None, "XY")],
        1,
        "Y on a is taken",
    ),
    "one address, and no nvidia-smi": ([node("a", "0")] * 2, 1, "without nvidia-smi"),
    "a fraction for each task": ([node("a", "01", None, "XY")] * 2, 1, ["X", "Y"]),
    "two for each task": ([node("a", "0123")] * 2, 2, ["01", "23"]),
    "more nodes than Spark gave GPUs": ([node("a", "01")] * 3, 1, "GPU 0, 1 on a is taken"),
    "3 workers on two hosts of 2": (
        [node("a", uuids="XY")] * 2 + [node("b", uuids="ZW")],
        None,
        ["X", "Y", "Z"],
    ),
    "two containers with other addresses, and one GPU": (
        [node("a", "0", None, "X"), node("b", "0", None, "X")],
        1,
        "X on b is taken",
    ),
    "the same, with GPUs for both": ([node(host, uuids="XY") for host in "ab"], None, ["X", "Y"]),
    "an even split": ([node(listed="0123")] * 2, None, ["01", "23"]),
    "too few for all": ([node(uuids="X")] * 2 + [node("b", uuids="Z")], None, ["", "", ""]),
    "addresses that count within the list": ([node("a", a, "12") for a in "01"], 1, ["1", "2"]),
    "addresses that are the list's entries": ([node("a", a, "12") for a in "12"], 1, ["1", "2"]),
    "the same, on one executor": ([node("a", "12", "12")] * 2, 1, ["1", "2"]),
    "an address that the list hides": ([node("a", "3", "12")], 1, r"\['3'\].*CUDA_VISIBLE_DEVICES=1,2 hides"),
    "an executor amount with no task amount": ([node("a", "13", None, "XYZW")], None, ["YW"]),
}


@pytest.mark.parametrize(("offers", "each", "expected"), TABLE.values(), ids=TABLE)
def test_placement(offers, each, expected):
    placed = gpus.place(offers, each)
    if isinstance(expected, str):
        assert re.search(expected, placed)
    else:
        assert placed == list(map(tuple, expected))


def test_independent_workers_need_no_equal_numbers():
    offers = [node("a", uuids="XY")] * 2 + [node("b", uuids="ZW")]
    assert gpus.place(offers, None, equal=False) == [("X",), ("Y",), ("Z", "W")]


@given(
    st.lists(
        st.tuples(st.sampled_from("ab"), st.lists(st.sampled_from("WXYZ"), unique=True)),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from([None, 1, 2]),
)
def test_no_gpu_is_shared_or_foreign_and_all_get_as_many(containers, each):
    placed = gpus.place([node(host, uuids=uuids) for host, uuids in containers], each)
    if isinstance(placed, str):
        assert each
        return
    used = [(host, gpu) for (host, _), own in zip(containers, placed, strict=True) for gpu in own]
    assert len(used) == len(set(used)) and len(set(map(len, placed))) == 1
    assert all(set(own) <= set(uuids) for (_, uuids), own in zip(containers, placed, strict=True))


@pytest.mark.parametrize(
    ("workers", "expected"),
    [
        ([("a", ("0",)), ("b", ("0",))], True),
        ([("a", ("GPU-1", "GPU-2")), ("a", ("GPU-3", "GPU-4"))], True),
        ([("a", ("0",)), ("a", ("0",))], False),
        ([("a", ("0",)), ("b", ())], False),
        ([("a", ()), ("b", ())], False),
    ],
)
def test_nccl_is_chosen_where_every_worker_has_a_gpu_of_its_own(workers, expected):
    known_as = [tuple(gpus.identity(name, host, GpuView()) for name in names) for host, names in workers]
    assert gpus.can_use_nccl(known_as) is expected


def test_each_node_gets_one_mig_slice_and_never_the_gpu_that_is_cut_up():
    listing = "".join(
        [
            "GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-aa)\n",
            *(f"  MIG 1g.5gb      Device  {n}: (UUID: MIG-{n})\n" for n in range(4)),
        ]
    )
    sight = GpuView(uuids=("GPU-aa",), slices=gpus.slices_in(listing))
    assert gpus.place([Offer("a", "1", sight)] * 2, None) == [("MIG-0",), ("MIG-1",)]
    given = [Offer(host, "1", replace(sight, addresses=("MIG-3",))) for host in "ab"]
    assert "MIG-3 on b is taken" in gpus.place(given, 1)
    assert not gpus.can_use_nccl([("MIG-0",), ("MIG-1",)])
