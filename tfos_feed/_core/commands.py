"""What the coordinator tells the nodes. A command is a call that is written down, and travels with a heartbeat."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, cast

from tfos_feed._core.messages import MicroBatch, Round, Totals


class PassCommands(Protocol):
    def open(self, pass_id: int, floor: int, kept: bool) -> None: ...

    def start_run(self, run: int, pass_id: int, fresh: bool) -> None:
        """If `fresh`, it is a stream's next micro-batch, whose partitions are numbered from 0 again."""

    def give_way(self, pass_id: int) -> None: ...

    def feeder_lost(self, pass_id: int, partition: int) -> None: ...

    def end_micro_batch(self, pass_id: int, end: MicroBatch) -> None: ...

    def stop_run(self, run: int) -> None: ...

    def start_over(self, pass_id: int) -> None:
        """Of a pass that is kept whole, and that nobody has read yet."""

    def seal(self, pass_id: int, totals: Totals) -> None: ...

    def leave(self, pass_id: int) -> None: ...

    def close(self, pass_id: int) -> None: ...

    def drop_kept(self, pass_id: int) -> None: ...


class WorkCommands(Protocol):
    def round(self, round_: Round) -> None: ...

    def no_more_work(self) -> None: ...

    def worker_done(self) -> None: ...

    def fail(self, cause: str) -> None: ...

    def release(self) -> None: ...


class ProcessCommands(Protocol):
    def probe(self, neighbour: str, ports: dict[str, tuple[str, int]]) -> None: ...

    def start(self, env: dict[str, str]) -> None: ...

    def stacks(self) -> None: ...

    def scalars(self, step: int, values: dict[str, float]) -> None: ...

    def stop(self, ask: bool) -> None: ...


class Commands(PassCommands, WorkCommands, ProcessCommands, Protocol):
    pass


@dataclass(frozen=True)
class Command:
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def is_one_of(self, kind: type) -> bool:
        return hasattr(kind, self.name)

    def give_to(self, target: object) -> None:
        getattr(target, self.name)(*self.args, **self.kwargs)


def written_to(post: Callable[[Command], object]) -> Commands:
    return cast(Commands, _Writer(post))


@dataclass(frozen=True)
class _Writer:
    post: Callable[[Command], object]

    def __getattr__(self, name: str) -> Callable[..., object]:
        return lambda *args, **kwargs: self.post(Command(name, args, kwargs))
