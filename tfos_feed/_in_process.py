"""`testing.run_in_process`: the real coordinator, feeder, node and worker, as threads of one process."""

import contextlib
import math
import os
import tempfile
import threading
from collections.abc import Callable
from typing import Any

from tfos_feed._columns import from_rows
from tfos_feed._core.commands import ProcessCommands
from tfos_feed._core.messages import ColumnSpec, Name, Offer, WorkerSetup
from tfos_feed._core.options import ClusterOptions
from tfos_feed._driver import exceptions
from tfos_feed._driver.coordinator.feeding import TrainCall
from tfos_feed._driver.coordinator.monitor import Coordinator, Site
from tfos_feed._driver.storage.checkpoints import Checkpoints
from tfos_feed._feeder import training
from tfos_feed._feeder.task import Task
from tfos_feed._node.manager import Node
from tfos_feed._node.shared_memory import SharedMemory
from tfos_feed._spark.engine import Jobs, Scope, SlotUse
from tfos_feed._spark.files import Storage
from tfos_feed._spark.inputs import FeedTask, Source
from tfos_feed._spark.ports import on_loopback
from tfos_feed._tensorflow.framework import TensorFlow
from tfos_feed._wire import calls, transport
from tfos_feed._wire.rpc import Manager
from tfos_feed._worker.context import Context
from tfos_feed._worker.link import Link

_HOST = "127.0.0.1"
_FOR_EVER = 1e6  # A debugger may hold every thread for as long as it likes.


class _ListSource(Source):
    def __init__(self, rows: list[Any]) -> None:
        self._rows = rows

    def check(self, form: ColumnSpec) -> None:
        """Only the rows themselves can tell."""

    def feed(self, task: FeedTask) -> None:
        task.partitions_left(task.run, 1)
        training.deal_rows(task.route, Task(task.run, 0), task.form, self._rows)

    def count(self) -> int:
        return len(self._rows)

    def columns(self) -> list[Name]:
        return from_rows.names_of(self._rows[0]) if self._rows else []


class _NoSpark(Jobs):
    """A job is only a thread, which ends when its feeder is told to."""

    def is_stopped(self) -> bool:
        return False

    def callers_scope(self) -> Scope:
        return None

    def tagged(self, scope: Scope, tag: str, description: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def cancel(self, tag: str) -> None:
        return None

    def slot_use(self, tag: str) -> SlotUse:
        return SlotUse(set(), 0)

    def fail_a_task(self, cause: str) -> None:
        return None


def run(
    map_fun: Callable[[Any, Any], Any],
    tf_args: Any,
    rows: list[Any],
    num_epochs: int,
    checkpoint_dir: str = "",
) -> Any:
    options, storage = ClusterOptions(1), Storage()
    role = options.roles[0]
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tfos_feed-"))
        checkpoints = Checkpoints(storage, checkpoint_dir or os.path.join(folder, "checkpoints"))
        stack.callback(checkpoints.release)
        site = Site(
            _NoSpark(),
            options,
            b"",
            storage,
            checkpoints,
            on_loopback,
            storage.default_fs,
            storage.working_dir,
            _FOR_EVER,
        )
        coordinator = Coordinator(site, 0, checkpoints.newest())
        stack.callback(coordinator.abort, "map_fun has ended.")
        events = stack.enter_context(Manager(coordinator.address, coordinator.key)).proxy(calls.Members)
        node = Node(role, options.queues, options.queue_bytes, folder, SharedMemory(), events.failed)
        listener = transport.bind(_HOST, range(1), "")
        manager = stack.enter_context(Manager(address := listener.getsockname(), coordinator.key))
        manager.serve([listener], *node.services)
        control = Manager(coordinator.address, coordinator.key)
        control.proxy(calls.Members).offer(Offer(_HOST, "driver"), role)
        control.proxy(calls.Members).register(role, address, address, 0, 0, os.getpid())
        threading.Thread(target=_take_commands, args=(control, role.name, node, manager), daemon=True).start()
        coordinator.start_workers(lambda _: {})
        coordinator.feeding.begin(TrainCall(_ListSource(rows), {}, "input", num_epochs, math.inf))
        coordinator.no_more_work()
        link = Link(WorkerSetup(coordinator.key, coordinator.address, address, role.name, folder))
        stack.callback(link.close)
        try:
            return Context(link, TensorFlow)._call(map_fun, tf_args)
        except Exception:
            # A failure of the feed reaches `map_fun` as a closed connection, or wrapped by TensorFlow.
            cause = coordinator.state.cause
            if link.reported or cause:
                raise link.reported or exceptions.to_error(cause, []) from None  # type: ignore[arg-type]
            raise


def _take_commands(control: Manager, name: str, node: Node, manager: Manager) -> None:
    with control, manager, contextlib.suppress(transport.LinkError):
        while True:
            for command in control.proxy(calls.Members).beat(name, node.feed.status()):
                if command.name == "stop":
                    return
                if not command.is_one_of(ProcessCommands):
                    node.obey(command)
