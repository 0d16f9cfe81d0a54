"""Keeps strangers from a TCP port that a library opens on every interface, by their source address.

It is a classic socket filter, which needs no privilege. The kernel drops what the filter refuses, so a stranger's
connection times out. Only Linux has it.
"""

import contextlib
import ctypes
import ipaddress
import os
import socket
import struct
import sys
import threading
from collections.abc import Collection, Iterator
from typing import NamedTuple

import psutil

_SO_ATTACH_FILTER = 26
_LOAD_WORD, _LOAD_BYTE, _SHIFT_RIGHT, _JUMP, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x30, 0x74, 0x05, 0x15, 0x06
_IP_HEADER = 2**32 - 0x100000  # SKF_NET_OFF. Offsets from 0 count from the TCP header.
_IPV4_SOURCE, _IPV6_SOURCE = _IP_HEADER + 12, _IP_HEADER + 8
_WHOLE_PACKET, _NOTHING = 2**32 - 1, 0
_POLL_SECONDS = 0.002


class _Instruction(NamedTuple):
    code: int
    operand: int
    skip_if_not: int = 0


def _program(hosts: Collection[str]) -> list[_Instruction]:
    admit, refuse = _Instruction(_RETURN, _WHOLE_PACKET), _Instruction(_RETURN, _NOTHING)
    ipv4, ipv6 = [_Instruction(_LOAD_WORD, _IPV4_SOURCE)], []
    for host in sorted(hosts):
        address = ipaddress.ip_address(host)
        address = getattr(address, "ipv4_mapped", None) or address
        if address.version == 4:
            ipv4 += [_Instruction(_JUMP_IF_EQUAL, int(address), 1), admit]
            continue
        for number, word in enumerate(struct.unpack("!4I", address.packed)):
            rest_of_this_host = 2 * (3 - number) + 1
            ipv6.append(_Instruction(_LOAD_WORD, _IPV6_SOURCE + 4 * number))
            ipv6.append(_Instruction(_JUMP_IF_EQUAL, word, rest_of_this_host))
        ipv6.append(admit)
    version = [_Instruction(_LOAD_BYTE, _IP_HEADER), _Instruction(_SHIFT_RIGHT, 4)]
    to_ipv6 = [_Instruction(_JUMP_IF_EQUAL, 6, 1), _Instruction(_JUMP, len(ipv4) + 1)]
    return [*version, *to_ipv6, *ipv4, refuse, *ipv6, refuse]


def admit_only(descriptor: int, hosts: Collection[str]) -> None:
    """A connection that a listening socket accepts inherits its filter."""
    program = _program(hosts)
    packed = (struct.pack("HBBI", each.code, 0, each.skip_if_not, each.operand) for each in program)
    code = ctypes.create_string_buffer(b"".join(packed))
    with socket.socket(fileno=os.dup(descriptor)) as same:
        same.setsockopt(
            socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(program), ctypes.addressof(code))
        )


def source_address(host: str) -> str | None:
    """The address that `host` sees this machine's connections come from. Nothing is sent."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return str(probe.getsockname()[0])
    return None


@contextlib.contextmanager
def guarding(port: int, hosts: Collection[str]) -> Iterator[None]:
    """Around a call that opens `port`, and may then wait for a long time. The filter stays after it."""
    if sys.platform != "linux":
        yield
        return
    over = threading.Event()

    def filter_all() -> bool:
        """Connections too, in case one has come before the filter."""
        own = [each for each in psutil.Process().net_connections("tcp") if each.laddr.port == port]
        for each in own:
            try:
                admit_only(each.fd, hosts)
            except OSError:
                if each.status == psutil.CONN_LISTEN:  # A connection may have been closed meanwhile.
                    raise
        return any(each.status == psutil.CONN_LISTEN for each in own)

    def watch() -> None:
        with contextlib.suppress(OSError):  # The last call meets it again, in the caller's thread.
            while not filter_all() and not over.wait(_POLL_SECONDS):
                pass
            filter_all()

    watcher = threading.Thread(target=watch, name="tfos_feed port filter", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
    filter_all()
