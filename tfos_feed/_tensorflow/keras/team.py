"""The replicas of `ctx.strategy()`, as the rest of this folder sees them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfos_feed._tensorflow.exchange import Exchange
from tfos_feed._tensorflow.keras import replica
from tfos_feed._tensorflow.keras.mirroring import WholeMetrics
from tfos_feed._worker.link import Link


class Team:
    def __init__(self, strategy: tf.distribute.Strategy, link: Link, options: Any) -> None:
        self.strategy, self.link = strategy, link
        self.replicas: int = strategy.num_replicas_in_sync
        self.local_replicas = len(strategy.extended.worker_devices)
        self.workers = self.replicas // self.local_replicas
        self.rank = (link.rank or 0) if self.workers > 1 else 0
        self.exchange = Exchange(strategy, options)
        self.whole_metrics = WholeMetrics(strategy)
        self._seeds = itertools.count()
        self.local_norm = False  # batch_norm="local"
        self.with_own_statistics: dict[
            int, Any
        ] = {}  # The layers that this holds for, in a custom loop's step.

    def gather(self, topic: str, value: Any) -> list[Any]:
        """Every worker's value, in rank order."""
        return self.link.gather(topic, value) if self.workers > 1 else [value]

    def next_common_seed(self) -> int:
        """The same on all workers, and another for each call."""
        return (self.link.briefing.entropy + next(self._seeds)) % 2**30

    def notify(self, text: str) -> None:
        """All workers run the same model, so one says it."""
        if self.rank == 0:
            self.link.warn(text)

    def on_replicas(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For a function that comes to the same value on all replicas. It gives the first one's."""

        @tf.autograph.experimental.do_not_convert
        def run(*args: Any) -> Any:
            strategy = self.strategy
            return strategy.experimental_local_results(tf.distribute.Strategy.run(strategy, function, args))[
                0
            ]

        return run


def team_of(strategy: tf.distribute.Strategy) -> Team | None:
    """None for a strategy that is not `ctx.strategy()`."""
    return getattr(strategy, "team", None)


def team_of_replica() -> Team | None:
    """None outside `ctx.strategy().run`."""
    return team_of(getattr(replica.context(), "strategy", None))
