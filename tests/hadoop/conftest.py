import contextlib
import shutil

import leaks
import pytest
from servers import S3, Hadoop


@pytest.fixture(scope="session")
def s3():
    server = S3()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def _servers(tmp_path_factory, scratch, s3):
    folder = tmp_path_factory.mktemp("hadoop")
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder)
        servers = Hadoop(stack, folder)
        servers.spark_defaults(s3)
        assert servers.listening() <= {"127.0.0.1", "::1"}
        yield servers


@pytest.fixture
def hadoop(_servers, no_leaks):
    earlier = set(_servers.container_logs().splitlines())
    yield _servers
    print(
        *[
            line
            for line in _servers.container_logs().splitlines()
            if line not in earlier and " INFO " not in line
        ],
        sep="\n",
    )
    leaks.wait_until(lambda: not _servers.containers(), 30, "the containers' processes to end")
    leaks.wait_until(lambda: not _servers.application_files(), 30, "the containers' files to go")
