"""The driver's server."""

from tfos_feed._spark.ports import Port
from tfos_feed._wire.rpc import Manager


class Listening(Manager):
    def __init__(self, port: Port, key: bytes, *services: object) -> None:
        super().__init__(port.address, key)
        self._port = port
        self.serve([port.listener], *services)

    def shutdown(self) -> None:  # type: ignore[override]
        super().shutdown()
        self._port.close()
