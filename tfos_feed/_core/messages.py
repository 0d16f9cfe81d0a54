"""What the processes tell each other."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Address = tuple[str, int] | str  # A host and a port, or the name of a Unix socket.
Name = str | int  # A column: a field's name, or a position in a tuple.
Totals = tuple[int, ...]  # A sealed pass's rows, by rank.
Line = tuple[Literal["stdout", "stderr", "noise"], str]  # Of a worker's output.
# A worker in a pass. After a look it is idle, and parked once it has opened another.
SeatState = Literal["reading", "idle", "parked", "left"]

RUN_PROPERTY = "tfos_feed.run"  # The local property that tells a feed task which run it belongs to.
BEAT = 0.25  # Seconds between two heartbeats.
STACK_SIGNAL = signal.SIGUSR2  # Makes a worker write down its Python stacks.
ASKED_STACKS = "-asked"  # Ends the name of the file for those that it writes with no signal.


@dataclass(frozen=True)
class Rules:
    """What a feeder has to know of the options. Each field is one value, or a dict by column."""

    fill: Any = None  # For nulls.
    varying: Any = None  # True for arrays that are declared to vary in length, where a null is an empty one.
    sparse: Any = None  # True for vectors that stay sparse.


@dataclass(frozen=True)
class Demand:
    """An option names a column."""

    argument: str
    name: Name
    needs: Literal["arrays", "vectors", "numbers"] | None = None


@dataclass(frozen=True)
class ShuffleKey:
    """The key to an order of all rows."""

    entropy: int
    dealt: int  # The number of the pass in which rows go to their workers.
    epoch: int = 0  # With `lanes`, a later pass over the cache of that many workers.
    lanes: int = 0


@dataclass(frozen=True)
class Deal:
    """How a pass with numbered rows is dealt."""

    shuffle: ShuffleKey | None = None
    seeded: bool = False
    whole: bool = False  # The nodes keep all rows before any is read.
    resumes: bool = False  # It is the rest of the epoch that the checkpoint was made in.


@dataclass(frozen=True)
class PartitionDigest:
    """A partition's first rows, in brief."""

    rows: int = 0
    checksum: int | None = 0  # None where only the number of rows is known.
    is_last: bool = False


@dataclass(frozen=True)
class MicroBatch:
    """Follows a micro-batch's last stripe."""

    name: str
    totals: Totals  # Of the stream so far.


@dataclass(frozen=True)
class Terms:
    """What a feeder is told of its partition."""

    numbered: bool = False
    expected: PartitionDigest = PartitionDigest()  # From an earlier run.
    done: bytes = b""  # A bitmap of the rows that a checkpoint has trained on.
    only_counts: bool = False
    shuffle: ShuffleKey | None = (
        None  # With it, the partition's rows among all rows, and the places to leave out.
    )
    start: int = 0
    length: int = 0
    total: int = 0
    skip: int = 0


@dataclass(frozen=True)
class ColumnSpec:
    """What a pass is asked for. Workers share a pass only if they ask for the same."""

    purpose: Literal["train", "validation", "adapt"] = "train"
    as_rows: bool = False  # Pickled rows for `next_batch`, rather than columns.
    columns: tuple[Name, ...] | None = None
    rules: Rules = field(default=Rules(), compare=False)
    rules_text: str = ""  # Stands for `rules` in comparisons, where a NaN would differ from itself.
    demands: tuple[Demand, ...] = field(default=(), compare=False)
    extra: str | None = None  # The name of a further input, whose purpose is that of validation rows.
    deal: Deal | None = None


@dataclass(frozen=True)
class Round:
    """One `train` call."""

    number: int
    qname: str
    num_epochs: int  # As given: 0 leaves it to the workers.
    cache: bool = False
    stream: bool = False
    extra: tuple[str, ...] = ()  # The names of its further inputs.
    keeps_offsets: bool = False  # It is a stream, whose offsets are kept with the checkpoints.

    def epochs_wanted(self, as_rows: bool) -> int:
        return 1 if self.stream else self.num_epochs or (10 if as_rows else 1)


@dataclass(frozen=True)
class Route:
    """How a feeder reaches the cluster."""

    key: bytes = field(repr=False)
    coordinator: Address
    nodes: tuple[Address, ...]  # By rank.
    local: tuple[Address, ...]  # Their Unix sockets, which only a feeder on the same host finds.
    chunk_bytes: int
    heartbeat_timeout: float  # Seconds of silence after which a peer counts as gone.


@dataclass
class Tally:
    """What one worker has been handed of one pass."""

    batch_size: int = 0
    steps: int = 0
    rows: int = 0
    dropped: int = 0
    padded: int = 0
    waited: float = 0.0
    finished: bool = False  # It has had the last batch.
    settled: bool = False  # It knows that, or it has left for good.
    peek: bool = False  # It reads only for the types of the first batch.


@dataclass(frozen=True)
class WorkerStatus:
    progress: int = 0  # Grows with anything that counts as progress.
    pass_id: int | None = None
    tally: Tally = field(default_factory=Tally)
    starving: bool = False  # It waits for Spark: for rows, or for a fact about them.
    wants_rows: bool = False  # Of the pass that it is in.
    saving: bool = False
    terminated: bool = False
    op_seconds: float = 0.0  # How long the main thread has been inside one TensorFlow call.
    in_collective: bool = False
    gathering: bool = False  # That collective is one of ours, a wait at the coordinator.
    stepping: str | None = None  # Or it is one of a model's, such as "a step of fit".
    in_lockstep: bool = False  # It uses a strategy, so a compiled step may be an all-reduce.
    serving: bool = False  # Inside `tf.distribute.Server.join`, which never returns.
    loss: float | None = None  # Of an estimator's epoch so far.


@dataclass(frozen=True)
class NodeStatus:
    rows: int = 0
    # The runs whose feeders have had to wait here since the last beat, each with the place that was full.
    holding: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class GpuView:
    """What an executor knows of GPUs."""

    addresses: tuple[str, ...] | None = None  # What Spark gave it; None if Spark does not hand out GPUs.
    listed: tuple[str, ...] | None = None  # Its CUDA_VISIBLE_DEVICES, if that is set.
    uuids: tuple[str, ...] = ()  # Of those in its container, by index.
    slices: tuple[tuple[str, str], ...] = ()  # The UUID of each MIG slice, after that of its GPU.


@dataclass(frozen=True)
class Offer:
    """Where a launch task finds itself."""

    host: str
    executor: str
    sight: GpuView = GpuView()
    cpus: int = 1


@dataclass(frozen=True)
class Role:
    executor_id: int
    job_name: str
    task_index: int
    rank: int | None  # None for the nodes that do not train.

    @property
    def name(self) -> str:
        return f"{self.job_name}:{self.task_index}"


@dataclass(frozen=True)
class Lifeline:
    """A server whose connections close when the user's session ends."""

    address: Address
    key: bytes = field(repr=False)


@dataclass(frozen=True)
class NodeSettings:
    """What a launch task is told."""

    key: bytes = field(repr=False)
    coordinator: Address
    heartbeat_timeout: float
    queues: tuple[str, ...]
    queue_bytes: int
    stripe_bytes: int
    loopback: bool  # All of the cluster is on the driver's host.
    shares_console: bool  # The executor's log is the driver's stderr.
    hold_port: bool
    tensorboard: bool
    log_dir: str | None
    ports: dict[str, str]  # The driver's port variables, for an executor that has none of its own.
    keep_warm: float = 0
    application_key: bytes = field(default=b"", repr=False)  # For warm interpreters, which outlive a cluster.
    lifeline: Lifeline | None = None  # For those too.


@dataclass(frozen=True)
class WorkerSetup:
    """What a worker is told by its supervisor."""

    key: bytes = field(repr=False)
    coordinator: Address
    node: Address
    name: str
    folder: str
    stacks: str = ""
    spark_files: str | None = None
    broadcasts: dict[int, str] = field(default_factory=dict)
    tf_socket: int = -1


@dataclass(frozen=True)
class Briefing:
    """What a worker is told by the coordinator."""

    role: Role
    workers: int
    cluster_spec: dict[str, list[str]]
    default_fs: str
    working_dir: str
    attempt: int
    fed: bool
    queue_bytes: int
    entropy: int  # For shuffles with no seed.
    log_level: int
    program: bytes = field(repr=False)
