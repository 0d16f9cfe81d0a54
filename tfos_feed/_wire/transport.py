"""Sockets whose two ends have proved to each other that they hold the cluster's key."""

import contextlib
import hmac
import os
import select
import socket
import time
from typing import Any

from tfos_feed._core.messages import Address
from tfos_feed._core.placement import host_port
from tfos_feed._wire import frames

HANDSHAKE_SECONDS = 10.0
_NONCE = 32


class LinkError(ConnectionError, EOFError):
    """A peer cannot be reached, has gone, or does not hold the key. To a Manager's server, that is an EOFError."""


class Descriptor(int):
    """A file descriptor, which reaches the caller when a call over a Unix socket returns it."""


def show(address: Address) -> str:
    return "the local socket" if isinstance(address, str) else host_port(*address)


class Channel:
    def __init__(self, sock: socket.socket, name: str) -> None:
        self.socket = sock
        self.name = name
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    def connect(cls, address: Address, key: bytes, silence_timeout: float | None) -> "Channel":
        """`silence_timeout` is the longest silence to bear, or None where another process does the watching."""
        with contextlib.ExitStack() as on_failure:
            try:
                if isinstance(address, str):
                    sock = on_failure.enter_context(socket.socket(socket.AF_UNIX))
                    sock.settimeout(silence_timeout)
                    sock.connect(address)
                else:
                    sock = on_failure.enter_context(socket.create_connection(address, silence_timeout or 60))
                channel = cls(sock, show(address))
                channel._prove(key, b"client", b"server", silence_timeout or 60)
            except (OSError, EOFError) as error:
                raise LinkError(f"cannot connect to {show(address)}: {error}") from None
            on_failure.pop_all()
        sock.settimeout(silence_timeout)
        return channel

    def admit(self, key: bytes) -> None:
        self._prove(key, b"server", b"client", HANDSHAKE_SECONDS)
        self.socket.settimeout(None)

    def _prove(self, key: bytes, me: bytes, peer: bytes, seconds: float) -> None:
        """Each side signs both nonces and its own role, so that no answer can be replayed or reflected."""
        deadline = time.monotonic() + seconds

        def read_into(view: memoryview) -> int:
            self.socket.settimeout(max(deadline - time.monotonic(), 1e-3))
            return self.socket.recv_into(view)

        mine = os.urandom(_NONCE)
        self.socket.sendall(mine)
        theirs = bytes(frames.read_exactly(read_into, _NONCE))
        proof = hmac.digest(key, me + mine + theirs, "sha256")
        # The server signs nothing for a stranger.
        if me == b"client":
            self.socket.sendall(proof)
        answer = bytes(frames.read_exactly(read_into, len(proof)))
        if not hmac.compare_digest(answer, hmac.digest(key, peer + theirs + mine, "sha256")):
            raise LinkError("the peer does not hold the key")
        if me == b"server":
            self.socket.sendall(proof)

    def send(self, message: tuple[Any, ...] | None) -> None:
        try:
            frames.write(self.socket.sendall, message)
            if message and isinstance(message[-1], Descriptor):
                socket.send_fds(self.socket, [b"."], [message[-1]])
        except OSError as error:
            raise LinkError(f"lost the connection to {self.name}: {error}") from None

    def keep_alive(self) -> None:
        """Never waits: a peer that is not reading must not block one that holds a lock."""
        if self._is(select.POLLOUT):
            self.send(None)

    def recv(self) -> tuple[Any, ...]:
        while (message := frames.read(self._read_into)) is None:
            pass
        if not isinstance(message[-1], Descriptor):
            return message
        try:
            [descriptor] = socket.recv_fds(self.socket, 1, 1)[1]
        except (OSError, ValueError) as error:
            raise LinkError(f"{self.name} has sent no file descriptor: {error}") from None
        return *message[:-1], Descriptor(descriptor)

    def _read_into(self, view: memoryview) -> int:
        try:
            got = self.socket.recv_into(view, 0, socket.MSG_WAITALL)
        except OSError as error:
            raise LinkError(f"lost the connection to {self.name}: {error}") from None
        if not got:
            raise LinkError(f"{self.name} has closed the connection")
        return got

    def has_input(self) -> bool:
        return self._is(select.POLLIN)

    def _is(self, event: int) -> bool:
        poll = select.poll()
        poll.register(self.socket, event)
        return bool(poll.poll(0))

    def interrupt(self) -> None:
        """Wakes any thread that is blocked on this channel."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()


def family_of(host: str) -> socket.AddressFamily:
    """IPv4, unless the host has only IPv6 addresses."""
    try:
        families = {family for family, *_ in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)}
    except socket.gaierror:
        return socket.AF_INET  # `bind` says what is wrong with the name.
    return socket.AF_INET if socket.AF_INET in families else socket.AF_INET6


def bind(host: str, ports: range, setting: str) -> socket.socket:
    """A socket on the first free port of a range; `setting` is the variable that changes the range."""
    family = family_of(host)
    problem: OSError | None = None
    for port in ports:
        sock = socket.socket(family)
        try:
            if port:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind((host, port))
            sock.listen(socket.SOMAXCONN)
            return sock
        except OSError as error:
            sock.close()
            problem = error
    shown = str(ports[0]) if len(ports) == 1 else f"{ports[0]}-{ports[-1]}"
    raise OSError(f"cannot listen on {host or 'this host'}, port {shown} ({problem}); see {setting}")


def bind_local(address: str) -> socket.socket:
    """A Unix socket that listens."""
    return socket.create_server(address, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
