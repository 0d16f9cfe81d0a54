"""Many connections as one list of pieces. Two junctions that swap their pieces carry connections to another host."""

import contextlib
import queue
import socket
import threading
from collections.abc import Callable
from typing import NamedTuple

_READ_BYTES = 1 << 20
_MOST_BYTES = 8 << 20  # That wait to be taken. Readers pause there, so no peer can fill our memory.


class Piece(NamedTuple):
    connection: int
    data: bytes | None  # None opens the connection, and no bytes close it.


class Junction:
    def __init__(self, connect: Callable[[], socket.socket] | None = None) -> None:
        """`connect` opens our end of a connection that the other junction has accepted."""
        self._connect = connect
        self._changed = threading.Condition()
        self._pieces: list[Piece] = []
        self._bytes = self._accepted = 0
        self._open: dict[int, tuple[socket.socket, queue.SimpleQueue[bytes]]] = {}
        self._is_closed = False

    def accept(self, connection: socket.socket) -> None:
        with self._changed:
            self._accepted += 1
            self._add(Piece(self._accepted, None))
            self._serve(self._accepted, connection)

    def take(self, seconds: float) -> list[Piece] | None:
        """What has been read, once there is some or the time is up. None after the last."""
        with self._changed:
            self._changed.wait_for(lambda: self._pieces or self._is_closed, seconds)
            pieces, self._pieces, self._bytes = self._pieces, [], 0
            self._changed.notify_all()
            return None if self._is_closed and not pieces else pieces

    def give(self, pieces: list[Piece]) -> None:
        """It never waits for a peer. Each has asked for what it gets, so little piles up."""
        for number, data in pieces:
            with self._changed:
                if data is None:
                    self._open_own_end(number)
                elif number in self._open:
                    self._open[number][1].put(data)

    def close(self) -> None:
        """Each connection ends once it has had what was given for it."""
        with self._changed:
            self._is_closed = True
            for _, to_write in self._open.values():
                to_write.put(b"")
            self._changed.notify_all()

    def wait_until_quiet(self, seconds: float) -> None:
        """Until every connection has been read to its end."""
        with self._changed:
            self._changed.wait_for(lambda: not self._open, seconds)

    def _open_own_end(self, number: int) -> None:
        assert self._connect
        try:
            self._serve(number, self._connect())
        except OSError:
            self._add(Piece(number, b""))

    def _add(self, piece: Piece) -> None:
        self._pieces.append(piece)
        self._bytes += len(piece.data or b"")
        self._changed.notify_all()

    def _serve(self, number: int, connection: socket.socket) -> None:
        if self._is_closed:
            return connection.close()
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        to_write = queue.SimpleQueue[bytes]()
        self._open[number] = connection, to_write
        arguments = number, connection, to_write
        threading.Thread(target=self._read, args=arguments, name="tfos_feed relay", daemon=True).start()

    def _read(self, number: int, connection: socket.socket, to_write: queue.SimpleQueue[bytes]) -> None:
        writer = threading.Thread(
            target=_write, args=(connection, to_write), name="tfos_feed relay", daemon=True
        )
        writer.start()
        with connection:
            with contextlib.suppress(OSError):
                while data := connection.recv(_READ_BYTES):
                    with self._changed:
                        self._changed.wait_for(lambda: self._bytes < _MOST_BYTES or self._is_closed)
                        self._add(Piece(number, data))
            with self._changed:
                del self._open[number]
                self._add(Piece(number, b""))
            to_write.put(b"")
            writer.join()


def _write(connection: socket.socket, to_write: queue.SimpleQueue[bytes]) -> None:
    with contextlib.suppress(OSError):
        for data in iter(to_write.get, b""):
            connection.sendall(data)
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
