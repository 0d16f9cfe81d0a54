import contextlib
import socket
import sys

import pytest
from leaks import wait_until
from standalone import free_port

from tfos_feed._host import port_filter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has socket filters.")


def gets_in(source, port):
    with socket.socket(socket.AF_INET6 if ":" in source else socket.AF_INET) as caller:
        caller.settimeout(0.2)
        caller.bind((source, 0))
        return caller.connect_ex(("::1" if ":" in source else "127.0.0.1", port)) == 0


def has_ipv6():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True


def test_only_the_listed_hosts_reach_a_filtered_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        many = [f"127.1.0.{n}" for n in range(1, 200)]
        port_filter.admit_only(server.fileno(), [*many, "::ffff:127.0.0.3", "::1"])
        callers = "127.1.0.1", "127.1.0.199", "127.0.0.3", "127.0.0.1", "127.1.0.200"
        assert [gets_in(each, server.getsockname()[1]) for each in callers] == [True] * 3 + [False] * 2


@pytest.mark.skipif(not has_ipv6(), reason="This host has no IPv6.")
@pytest.mark.parametrize(
    ("hosts", "admitted"), [(["::0", "::1"], True), (["::2", "1::1", "127.0.0.1"], False)]
)
def test_an_ipv6_caller_is_known_by_its_whole_address(hosts, admitted):
    with socket.create_server(("::1", 0), family=socket.AF_INET6) as server:
        port_filter.admit_only(server.fileno(), hosts)
        assert gets_in("::1", server.getsockname()[1]) is admitted


def test_a_port_is_filtered_while_the_call_that_opened_it_still_waits():
    port = free_port()
    with contextlib.ExitStack() as stack, port_filter.guarding(port, ["127.0.0.1"]):
        stack.enter_context(socket.create_server(("127.0.0.1", port)))
        wait_until(lambda: not gets_in("127.0.0.9", port), 5, "the filter")
        assert gets_in("127.0.0.1", port)
