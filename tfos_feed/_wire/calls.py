"""Every call that one process makes on another. What the coordinator tells the nodes is in `_core/commands.py`."""

import pickle
from typing import Any, Literal, NamedTuple, Protocol

from tfos_feed._core.checkpoint import Found, Manifest
from tfos_feed._core.commands import Command
from tfos_feed._core.failures import Failure
from tfos_feed._core.inbox import Item, Stripe
from tfos_feed._core.messages import (
    Address,
    Briefing,
    ColumnSpec,
    Line,
    NodeStatus,
    Offer,
    PartitionDigest,
    Role,
    Round,
    SeatState,
    Tally,
    Terms,
    Totals,
    WorkerStatus,
)
from tfos_feed._wire.frames import Payload
from tfos_feed._wire.rpc import Remote
from tfos_feed._wire.transport import Descriptor

Slot = tuple[int, int]  # Where it starts and ends in a node's shared memory.
Fact = Literal["count", "columns"]


class JoinReply(NamedTuple):
    wants_more: bool
    slot: Slot | None  # For the next stripe.


class PutReply(NamedTuple):
    matches_earlier_attempt: bool
    room: JoinReply | None  # None: the queue is full.


class GetReply(NamedTuple):
    items: list[Item]
    totals: Totals | None  # Once the pass is sealed.


class OpenReply(NamedTuple):
    pass_id: int
    totals: Totals | None  # These two are for rows that an earlier pass has left on the nodes' disks.
    kept_as: int | None


class SealedReply(NamedTuple):
    totals: Totals
    first_place: int | None  # In the shuffle, if the rows were dealt by one.


class SeenReply(NamedTuple):
    partitions: int | None
    marks: dict[int, PartitionDigest]
    is_exact: bool


class RowsToScore(NamedTuple):
    ticket: int
    qname: str
    rows: Payload


Work = Round | RowsToScore | Literal["items", "end"]

# On a node.


class FeedQueue(Remote, Protocol):
    """The joinable queue between the feeders and the worker. A feeder's calls raise what the error queue holds."""

    def put(self, run: int, stripe: Stripe) -> PutReply:
        """Never waits."""

    def join(self, run: int, last_stripe_bytes: int) -> JoinReply:
        """Waits until the worker has made room."""

    def get(self, pass_id: int, unused: list[Slot]) -> GetReply | None:
        """Waits for stripes. None if the worker is no longer in the pass.

        The worker has a stripe's slot until it names that among the `unused`.
        """

    def task_done(self, pass_id: int) -> None:
        """The stripes from `get` have been read, so they make room in the queue."""

    def kept(self, pass_id: int) -> list[Item] | None:
        """All stripes of a sealed pass of cached or validation rows; None once its round is over."""


class Driver(Remote, Protocol):
    """What the worker hears of the driver's calls, through its node."""

    def next_work(self, round_number: int, qname: str | None, wait: bool) -> Work | None:
        """That round, or the end. With a `qname`, also user code's items in that queue, and rows to score."""

    def is_fed(self, qname: str) -> bool:
        """Whether the driver has had rows for it. The queue "input" gets its end in any case."""

    def wait_for_item_or_rows(self, qname: str, seconds: float) -> None: ...

    def terminate(self) -> None: ...

    def wait_for_release(self) -> None: ...


class ScoringQueue(Remote, Protocol):
    def score(self, qname: str, rows: Payload) -> Payload | None:
        """The results, or None if this worker takes no more chunks and another has to."""

    def results(self, ticket: int, results: Payload) -> None:
        """Results for a feeder that has gone are discarded."""


class Memory(Remote, Protocol):
    def descriptor(self) -> Descriptor: ...


class NamedQueue(Remote, Protocol):
    """One of the queues that user code sees. An item for the error queue comes with what it means."""

    def put_item(self, item: Payload, meaning: Failure | None) -> None: ...

    def get_item(self, seconds: float, is_worker: bool) -> Payload: ...

    def task_done(self) -> None: ...

    def join_items(self, is_worker: bool) -> None: ...

    def size(self, is_worker: bool) -> int: ...


class Names(Remote, Protocol):
    def has_queue(self, name: str) -> bool: ...

    def value(self, key: Any) -> Payload: ...

    def set_value(self, key: Any, value: Payload) -> None: ...


# On the coordinator.


class Members(Remote, Protocol):
    """A role lasts as long as the connection that got it, and a node as long as the one that registered it."""

    def hold_slot(self) -> None:
        """Returns when the driver waits for no more executors."""

    def offer(self, offer: Offer, role: Role | None) -> Role | None: ...

    def register(
        self, role: Role, address: tuple[str, int], local: Address, tf_port: int, tb_port: int, pid: int
    ) -> None: ...

    def beat(self, name: str, status: NodeStatus) -> list[Command]: ...

    def output(self, name: str, lines: list[Line]) -> None: ...

    def probed(self, name: str) -> None: ...

    def stack(self, name: str, dump: str) -> None: ...

    def hello(self, name: str, pid: int) -> Briefing: ...

    def loaded(self, name: str) -> None: ...

    def returned(self, name: str, result: bytes | None) -> None: ...

    def failed(self, failure: Failure) -> None: ...


class Progress(Remote, Protocol):
    def status(self, name: str, status: WorkerStatus) -> bool:
        """Whether the driver has asked training to stop."""

    def checkpoints(self) -> Found | None:
        """None without a `checkpoint_dir`."""

    def resuming(self) -> None:
        """The program goes on from the newest checkpoint, if there is one."""

    def may_save(self) -> None:
        """Raises if the folder is no longer this job's."""

    def checkpoint_saved(self, manifest: Manifest) -> None: ...


class Passes(Remote, Protocol):
    """For workers. A `number` is a round's."""

    def open(self, rank: int, number: int, form: ColumnSpec, floor: int) -> OpenReply: ...

    def move(self, rank: int, pass_id: int, state: SeatState, tally: Tally) -> bool:
        """False if the pass was closed while the worker was not reading it."""

    def sealed(self, rank: int, pass_id: int) -> SealedReply | None:
        """Waits until the nodes keep all rows. None if the worker is no longer in the pass."""

    def seen_of(self, pass_id: int) -> SeenReply:
        """What a checkpoint has to know of the pass's input."""

    def has_had(self, rank: int, micro_batch: str) -> None:
        """Spark may commit it, as far as this worker is concerned."""

    def waits_for_more(self, rank: int, after: int | None) -> None: ...

    def quit_round(self, rank: int, number: int | None) -> None:
        """None is every round."""

    def validation(self, number: int, form: ColumnSpec) -> tuple[int, Totals]:
        """Waits until the nodes keep those rows."""

    def fact(self, number: int, name: Fact) -> Any:
        """Of a round's rows, found out once."""

    def counted(self, number: int) -> int | None:
        """The count, if any worker has asked for it. All workers get the same answer."""


class Dealing(Remote, Protocol):
    """For feeders. One whose connection closes between `begin` and `finish` is lost."""

    def run_for(self, pass_id: int, partition: int) -> int | None:
        """For a job that has a task for every partition. None if that one is not needed, and 0 during a pause."""

    def begin(self, run: int, partition: int) -> Terms | None:
        """None if the run wants no rows."""

    def see(self, run: int, partition: int, mark: PartitionDigest, changed: bool) -> bool:
        """Whether the run wants more."""

    def tail(self, run: int, partition: int, rows: int, shares: list[int] | None) -> int | None:
        """The cursor for the partition's last rows, or None if the run is over. A shuffle gives each rank's share."""

    def inexact(self, run: int) -> None: ...

    def finish(self, run: int) -> None:
        """Every node has every row. This may wait, so that Spark starts no other partition in the task's slot."""

    def feeder_failed(self, run: int, failure: Failure) -> None: ...


class Leases(Remote, Protocol):
    def lease(self, feed_timeout: float) -> int:
        """The rank of a free worker."""

    def end_lease(self) -> None: ...

    def raise_cause(self) -> None:
        """For a feeder that has lost a node, so that its task fails with the reason."""


class Reports(Remote, Protocol):
    def report(self, name: str, values: Payload) -> bool:
        """Whether the driver has asked to stop."""

    def fitting(self, rank: int, inside: bool) -> None: ...

    def epoch_reported(self, rank: int, count: int) -> bool:
        """Waits for the others' reports of this epoch, and says whether all of them can and should stop."""


class Gathers(Remote, Protocol):
    def gather(self, key: Any, rank: int, value: Payload) -> dict[int, Payload]:
        """Every worker's value by rank, but for the workers that have returned."""


class Files(Remote, Protocol):
    """A transfer is tied to its connection, so that a killed worker's is undone."""

    def upload(self, uri: str) -> None: ...

    def upload_add(self, relative: str, is_folder: bool) -> None: ...

    def upload_write(self, data: pickle.PickleBuffer) -> None: ...

    def upload_end(self, commit: bool) -> None: ...

    def listing(self, uri: str) -> list[tuple[str, str, bool]]:
        """Each entry's relative path and name, and whether it is a folder."""

    def download(self, uri: str, relative: str) -> None: ...

    def download_piece(self) -> pickle.PickleBuffer: ...
