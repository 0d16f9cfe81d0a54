import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

from leaks import threads, wait_until

from tfos_feed._wire.junction import Junction


def test_each_connection_gets_its_own_bytes_in_order_and_then_its_end():
    def echo(connection):
        with connection:
            while data := connection.recv(5000):
                connection.sendall(data)

    def connect():
        ours, theirs = socket.socketpair()
        threading.Thread(target=echo, args=(theirs,)).start()
        return ours

    def pump(source, target):
        while (pieces := source.take(1)) is not None:
            target.give(pieces)

    def call(seed):
        ours, theirs = socket.socketpair()
        near.accept(theirs)
        sent = random.Random(seed).randbytes(seed * 3_000_000 + 1)
        ours.sendall(sent)
        assert ours.recv(len(sent), socket.MSG_WAITALL) == sent
        return ours

    near, far = Junction(), Junction(connect)
    with ThreadPoolExecutor(7) as pool:
        pool.submit(pump, near, far), pool.submit(pump, far, near)
        try:
            callers = list(pool.map(call, range(5)))
        finally:
            far.close(), near.close()
    assert [each.recv(1) for each in callers] == [b""] * 5
    wait_until(lambda: not threads(), 5)
