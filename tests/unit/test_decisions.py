"""The pure decisions in `_core`."""

import itertools
import signal
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfos_feed import DataError
from tfos_feed._core import checkpoint, commands, failures, placement, stalls, steps
from tfos_feed._core.clock import Clock
from tfos_feed._core.dealing import Ledger
from tfos_feed._core.epochs import HEAD, Extent, extent
from tfos_feed._core.failures import Failure
from tfos_feed._core.messages import ColumnSpec, GpuView, NodeStatus, Offer, Round, Tally, WorkerStatus
from tfos_feed._core.passes import Schedule
from tfos_feed._spark.connect import plans

TF = "tensorflow.python.framework.errors_impl."


def raised(name, text="", node="worker:0", when=0.0):
    classes = (name,) if "." in name else (f"{TF}{name}Error", f"{TF}OpError")
    return Failure("raised", text, node, classes=classes, when=when)


@given(st.integers(1, 9), st.lists(st.integers(0, 50), max_size=20), st.integers(0, 99))
def test_totals_differ_by_at_most_one_row_and_a_retry_changes_nothing(workers, sizes, cursor):
    ledger = Ledger(workers, cursor)
    answers = [ledger.tail(number, rows) for number, rows in enumerate(sizes)]
    assert [ledger.tail(number, rows) for number, rows in enumerate(sizes)] == answers
    assert sum(ledger.totals) == sum(sizes) and max(ledger.totals) - min(ledger.totals) <= 1
    for number, rows in enumerate(sizes):
        with pytest.raises(DataError):
            ledger.tail(number, rows + 1)


@given(st.integers(1, 300), st.integers(1, 70))
def test_equal_steps(fewest, size):
    totals = [fewest, fewest + 1]
    for rank, total in enumerate(totals):
        plan = steps.plan(totals, rank, size, False)
        assert plan.steps == -(-totals[1] // size) and all(0 < each <= size for each in plan.last)
        assert plan.full * size + sum(plan.last) == total + plan.padded
        assert total < steps.rows_needed(plan.full + 1, size, False)


@given(
    st.builds(
        Tally,
        steps=st.integers(0, 2 * HEAD),
        finished=st.booleans(),
        settled=st.booleans(),
        peek=st.booleans(),
    )
)
def test_a_pass_only_grows_into_an_epoch_and_a_look_can_be_rewound(tally):
    found = extent(tally)
    assert found is not Extent.LOOK or tally.steps <= HEAD
    assert found is not Extent.WHOLE or (tally.finished and not tally.peek)
    assert found is Extent.LOOK or extent(replace(tally, steps=tally.steps + 1)) is not Extent.LOOK
    assert (extent(replace(tally, finished=True, settled=True)) is Extent.WHOLE) != tally.peek


@pytest.mark.parametrize(
    ("tally", "total", "found"),
    [
        (Tally(steps=1, finished=True), None, Extent.LOOK),
        (Tally(steps=2, finished=True), None, Extent.WHOLE),
        (Tally(steps=HEAD), None, Extent.LOOK),
        (Tally(steps=1, settled=True), None, Extent.PART),
        (Tally(steps=HEAD + 1, finished=True, peek=True), None, Extent.PEEK),
        (Tally(steps=1, rows=5), 5, Extent.WHOLE),
    ],
)
def test_what_counts_as_an_epoch(tally, total, found):
    assert extent(tally, total) is found


@given(st.lists(st.integers(0, 40), min_size=1, max_size=20))
def test_the_clock_runs_with_the_driver_and_remembers_its_pauses(quarters):
    clock = Clock(itertools.accumulate([0, *(each / 4 for each in quarters)]).__next__)
    assert [clock.now() for _ in quarters][-1] == sum(min(each / 4, 1) for each in quarters)
    assert clock.longest_pause(0) == (max(quarters) / 4 if max(quarters) > 4 else 0)


@pytest.mark.parametrize("finished", [False, True])
def test_a_parked_seat_keeps_only_a_pass_that_may_become_an_epoch(finished):
    schedule, round_ = Schedule(2, lambda rank: commands.written_to(id)), Round(1, "input", 1)
    first, _ = (schedule.open(rank, round_, ColumnSpec(), 0, 0) for rank in range(2))
    schedule.move(0, first.id, "left", Tally(steps=HEAD + 1, finished=finished), 0)
    assert schedule.move(1, first.id, "parked", Tally(), 0) == finished


SYMPTOMS = [
    raised("Unavailable"),
    Failure("spark", ""),
    Failure("link", ""),
    Failure("died", "", signal=signal.SIGABRT),
]
CAUSES = [
    raised("builtins.ValueError"),
    Failure("died", "", signal=9),
    Failure("lost", ""),
    Failure("data", ""),
]


@given(st.lists(st.sampled_from(SYMPTOMS), min_size=1), st.sampled_from(CAUSES), st.floats(0, 1))
def test_the_cause_comes_first_even_when_its_symptoms_are_reported_earlier(symptoms, cause, delay):
    late = Failure(**{**vars(cause), "when": delay})
    assert failures.root_cause(symptoms, now=delay) is None
    assert failures.root_cause([*symptoms, late], now=delay) is late
    assert failures.root_cause(symptoms, now=failures.SETTLE) in symptoms


@pytest.mark.parametrize(
    ("failure", "restart"),
    [
        *((Failure(kind, ""), True) for kind in ("died", "lost", "timeout", "link")),
        *((Failure(kind, ""), False) for kind in ("data", "spark", "early", "stopped")),
        *((raised(n), True) for n in ("Aborted", "Unavailable", "DeadlineExceeded", "Cancelled", "DataLoss")),
        (raised("FailedPrecondition"), True),
        (raised("FailedPrecondition", "Error\n  File x, line 1\n    if nan in losses:\nno table"), True),
        (raised("builtins.ConnectionError"), True),
        (raised("builtins.ValueError"), False),
        (raised("ResourceExhausted"), False),
        (raised("Aborted", "Tensor had NaN values"), False),
        (raised("Aborted", "Tensor had Inf values"), False),
        (raised("Unavailable", "the finance service is down"), True),
        (raised("FailedPrecondition", "Compilation failure: no kernel"), False),
        (raised("Cancelled", "Incompatible shapes: [2] vs. [3]"), False),
        (raised("InvalidArgument", "Attempting to use uninitialized value w"), True),
        (raised("InvalidArgument", "index 7 is out of range"), False),
        (raised("OutOfRange", node="evaluator:0"), True),
        (raised("OutOfRange"), False),
    ],
)
def test_the_restart_policy(failure, restart):
    assert failures.may_pass(failure) is restart


@given(st.integers(1, 9), st.integers(1, 5), st.randoms())
def test_nodes_spread_over_executors_before_they_double_up(nodes, executors, random):
    wanted, placed = placement.roles(nodes, 0, None, False), {}
    for _ in range(nodes + 1):
        for executor in random.sample(list(range(executors)) * 3, 3 * executors):
            role = placement.admit(offer := Offer("host", str(executor)), placed, wanted, executors)
            if not isinstance(role, str):
                placed[role] = offer
    load = [sum(offer.executor == str(n) for offer in placed.values()) for n in range(executors)]
    assert sum(load) == nodes and max(load) - min(load) <= 1


def test_a_node_whose_gpu_is_taken_can_only_be_a_ps():
    ps, first, second = wanted = placement.roles(3, 1, None, False)
    sight = GpuView(("0",))
    placed = {first: Offer("a", "1", sight)}
    assert placement.admit(Offer("b", "2", sight), placed, wanted, 1, 1) == second
    assert placement.admit(Offer("a", "2", sight), placed, wanted, 1, 1) == ps
    placed[ps] = Offer("a", "2", sight)
    assert "GPU 0 on a is taken" in placement.admit(Offer("a", "2", sight), placed, wanted, 1, 1)


def test_workers_pass_the_proxy_by_and_the_users_exceptions_stay():
    spec = {"chief": ["10.0.0.1:7"], "worker": ["[fd00::2]:7", "10.0.0.1:8"]}
    assert placement.past_the_proxy(spec, {}) == "localhost,10.0.0.1,fd00::2"
    assert placement.past_the_proxy({}, {"no_proxy": "a,b"}) == "a,b,localhost"
    assert placement.past_the_proxy({}, {"no_proxy": "a", "no_grpc_proxy": "c"}) == "c,localhost"


def test_only_a_later_attempt_at_the_same_call_is_the_same_run():
    first = {"application": "a", "attempt": "1", "call": 1}
    changes = [{"attempt": "2"}, {}, {"attempt": "2", "call": 2}, {"attempt": "2", "application": "b"}]
    assert [checkpoint.is_same_run(first, first | change) for change in changes] == [
        True,
        False,
        False,
        False,
    ]


def test_a_manifest_of_format_1_opens_and_a_newer_one_is_refused():
    stored = b'{"format": 1, "epoch": 3, "arguments": "a", "sha256": "b", "cursor": 7}'
    assert checkpoint.Manifest.from_json(stored) == checkpoint.Manifest(3, "a", "b", 7, passes=3)
    with pytest.raises(checkpoint.NewerFormatError):
        checkpoint.Manifest.from_json(stored.replace(b"1", b"99"))


def test_equal_arguments_have_one_fingerprint():
    import argparse

    one, other = set([0, 8]), set([8, 0])
    assert list(one) != list(other)
    assert checkpoint.fingerprint(argparse.Namespace(a=1, b=one)) == checkpoint.fingerprint(
        {"b": other, "a": 1}
    )
    assert checkpoint.fingerprint([object()]) == checkpoint.fingerprint([object()])
    assert checkpoint.fingerprint({"rate": 0.1}) != checkpoint.fingerprint({"rate": 0.2})


@pytest.mark.parametrize(
    ("doing", "quiet", "deadlock"),
    [
        ({"in_collective": True, "gathering": True}, 31, True),
        ({"in_collective": True, "gathering": True}, 29, False),
        ({"in_collective": True, "op_seconds": 31}, 31, True),
        ({"in_lockstep": True, "op_seconds": 31}, 31, True),
        ({"op_seconds": 31}, 31, False),
        ({}, 31, False),
    ],
)
def test_a_deadlock_is_told_from_a_slow_step(doing, quiet, deadlock):
    workers = WorkerStatus(1, 1, Tally(8), **doing), WorkerStatus(1, 1, Tally(400), starving=True)
    sights = [
        stalls.WorkerView("", "", quiet, False, worker, NodeStatus(holding={1: "memory"}))
        for worker in workers
    ]
    assert stalls.is_deadlock(sights, 30) == deadlock


CACHED = """InMemoryTableScan [id#0L]
   +- InMemoryRelation [id#0L], StorageLevel(disk, memory, 1 replicas)
         +- Exchange RoundRobinPartitioning(3), REPARTITION_BY_NUM
"""


@pytest.mark.parametrize(
    ("plan", "has_one"),
    [
        ("Project [Exchange #1]\n+- BroadcastExchange HashedRelationBroadcastMode\n", False),
        ("Union\n:- Range (0, 5)\n+- Exchange hashpartitioning(id#0L, 200)\n", True),
        ("TakeOrderedAndProject(limit=5, orderBy=[id#0L ASC NULLS FIRST])\n+- Range (0, 9)\n", True),
        (CACHED, False),
        (f"{CACHED}+- Exchange SinglePartition\n", True),
    ],
)
def test_a_shuffle_is_seen_in_a_plan_unless_it_is_cached(plan, has_one):
    assert plans.has_a_shuffle(plan) == has_one
