"""`ctx.mgr`: the node's Manager, whose queues also give the rows that Spark feeds to them."""

import os

from tfos_feed._tfos.next_batch import ClusterRows
from tfos_feed._tfos.row_queue import RowQueue
from tfos_feed._wire import queues
from tfos_feed._worker.checkpoints.saver import Saver
from tfos_feed._worker.framework import Framework
from tfos_feed._worker.link import Link
from tfos_feed._worker.passes.position import Position


class WorkerManager(queues.Manager):
    """All feeds and queues that are made from it share one place in the data."""

    def __init__(self, link: Link, framework: Framework) -> None:
        super().__init__(link.setup.node, link.setup.key)
        self._link, self._framework = link, framework
        self._position = Position(link)
        self._saver = Saver(self._position)
        self._rows = ClusterRows(self._position)
        self._queues: dict[str, RowQueue] = {}
        self._worker_pid = os.getpid()
        self.set("state", "running")

    def get_queue(self, name: str) -> queues.Queue | None:
        if name not in self._queues:
            plain = super().get_queue(name)
            if plain is None or self._link.rank is None or not self._link.briefing.fed:
                return plain
            self._queues.setdefault(name, RowQueue(self, name, self._position, self._rows, self._queues))
        return self._queues[name]
