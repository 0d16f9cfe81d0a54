"""The driver's port."""

import os

from tfos_feed._core.options import port_range, port_setting
from tfos_feed._spark.engine import DriverHosts
from tfos_feed._wire import transport
from tfos_feed._wire.rpc import Manager
from tfos_feed.errors import StartupError


def listen(hosts: DriverHosts, key: bytes, *services: object) -> tuple[Manager, tuple[str, int]]:
    """The server, and the address to give to executors."""
    ports = port_range("TFOS_SERVER_PORT", port_setting(os.environ, "TFOS_SERVER_PORT"))
    try:
        listener = transport.bind(hosts.bound, ports, "TFOS_SERVER_HOST and TFOS_SERVER_PORT")
    except OSError as error:
        raise StartupError(f"The driver {error}.") from None
    address = hosts.given, listener.getsockname()[1]
    manager = Manager(address, key)
    manager.serve([listener], *services)
    return manager, address
