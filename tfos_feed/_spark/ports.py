"""The port at which executors reach the driver."""

import os
import socket
from dataclasses import dataclass

from tfos_feed._core.messages import Lifeline
from tfos_feed._core.options import port_range, port_setting
from tfos_feed._spark.settings import Settings
from tfos_feed._wire import transport
from tfos_feed.errors import StartupError

LOOPBACK = "127.0.0.1"
_EVERY_IPV4, _EVERY_IPV6 = "0.0.0.0", "::"


@dataclass
class Port:
    listener: socket.socket  # In this process. Whoever serves it closes it.
    address: tuple[str, int]  # For the executors.
    lifeline: Lifeline | None = None  # Where executors do not end with the session.

    @property
    def problem(self) -> str | None:
        """Why nobody can reach it any more."""
        return None

    def close(self) -> None:
        """Its server has stopped. This may be called again."""


@dataclass(frozen=True)
class Wish:
    """The host and the ports that the user has chosen."""

    host: str | None
    ports: range

    @classmethod
    def from_environment(cls) -> "Wish":
        ports = port_range("TFOS_SERVER_PORT", port_setting(os.environ, "TFOS_SERVER_PORT"))
        return cls(os.environ.get("TFOS_SERVER_HOST"), ports)


def on_loopback() -> Port:
    listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
    return Port(listener, listener.getsockname())


def on_sparks_driver(settings: Settings, wish: Wish) -> Port:
    """Call it on that host."""
    bound, given = _hosts(settings, wish.host)
    try:
        listener = transport.bind(bound, wish.ports, "TFOS_SERVER_HOST and TFOS_SERVER_PORT")
    except OSError as error:
        raise StartupError(f"The driver {error}.") from None
    return Port(listener, (given, listener.getsockname()[1]))


def _hosts(settings: Settings, chosen: str | None) -> tuple[str, str]:
    """The one to listen on, and the one to give to executors."""
    if settings.is_on_one_host and not chosen:
        return LOOPBACK, LOOPBACK
    host = (chosen or settings.get("spark.driver.host") or "").strip("[]")
    if chosen and _is_local(host):
        return host, host
    # A chosen host may be a name for this one from outside, such as a NAT's.
    bound = _EVERY_IPV4 if chosen else (settings.get("spark.driver.bindAddress") or host).strip("[]")
    if bound == _EVERY_IPV4 and transport.family_of(host) == socket.AF_INET6:
        return _EVERY_IPV6, host  # To Java, 0.0.0.0 means those too.
    return bound, host


def _is_local(host: str) -> bool:
    try:
        transport.bind(host, range(1), "").close()
    except OSError:
        return False
    return True
