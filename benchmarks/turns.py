"""Clusters that stay up side by side and take turns, so that a slow spell of the machine hits all of them alike."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from common import REPEATS

from tfos_feed import TFCluster

TURNS = 1 + REPEATS  # The first warms up.
# From a way, a model's name and `ctx`: a function that fits one epoch, and gives some numbers, the time first.
Prepare = Callable[[str, str, Any], Callable[[], tuple[float, ...]]]


@contextlib.contextmanager
def clusters(
    spark: Any,
    ways: Mapping[str, int],
    names: list[str],
    prepare: Prepare,
    feed: Callable[[Any, str, int], object],
) -> Iterator[Callable[[str, str, int], list[float]]]:
    """`ways` has each one's number of workers. Those with "fed" in their name get `feed(cluster, name, workers)`.

    It gives a function of a way, a name and a turn, which runs that epoch and returns the slowest worker's numbers.
    """

    def drive(way: str, workers: int) -> None:
        with TFCluster.run(spark, _work, (way, names, folder, prepare), workers) as cluster:
            for name in names if "fed" in way else ():
                feed(cluster, name, workers)

    def alive() -> bool:
        return all(each.result() is None for each in drivers if each.done())

    def take_turn(way: str, name: str, turn: int) -> list[float]:
        Path(folder, f"{way} {name} {turn}").touch()
        texts = [_wait_for(Path(folder, f"{way} {name} {turn} {rank}"), alive) for rank in range(ways[way])]
        return max(list(map(float, text.split())) for text in texts)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(ways)) as threads:
        drivers = [threads.submit(drive, *each) for each in ways.items()]
        yield take_turn


def _work(args: tuple[str, list[str], str, Prepare], ctx: Any) -> None:
    """Fits an epoch whenever the driver makes this way's next file."""
    import tensorflow as tf

    way, names, folder, prepare = args
    if way == "stock":
        ctx.scope = tf.distribute.MultiWorkerMirroredStrategy().scope
    else:
        ctx.scope = ctx.strategy().scope if "fed" in way else tf.distribute.get_strategy().scope
    for name in names:
        for turn in range(TURNS):
            _wait_for(Path(folder, f"{way} {name} {turn}"))
            if not turn:
                assert "fed" not in way or ctx.get_data_feed().next_round()
                epoch = prepare(way, name, ctx)
            done = Path(folder, f"{way} {name} {turn} {ctx.rank}")
            done.with_suffix(".new").write_text(" ".join(map(str, epoch())))
            done.with_suffix(".new").rename(done)


def _wait_for(file: Path, alive: Callable[[], bool] = lambda: True) -> str:
    while not file.exists():
        assert alive()
        time.sleep(0.1)
    return file.read_text()
