import contextlib
import os
import sys
import tempfile
from pathlib import Path

import connect_server
import leaks
import programs
import pyspark_daemon
import pytest
from hypothesis import settings

from tfos_feed import testing
from tfos_feed._columns import compiled

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

os.environ.update(TF_CPP_MIN_LOG_LEVEL="2", PYSPARK_PYTHON=sys.executable)
# Jobs this small end before a JVM's second compiler, its parallel collector or its checks of jars have paid off.
BRIEF_JVM = (
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"
)
os.environ["JAVA_TOOL_OPTIONS"] = f"{BRIEF_JVM} {os.environ.get('JAVA_TOOL_OPTIONS', '')}"


def pytest_addoption(parser):
    parser.addoption(
        "--connect", metavar="URL", help='run over Spark Connect: with that server, or with "own"'
    )


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        leaks.begin_a_run()
    if config.getoption("connect"):
        os.environ[programs.CONNECT_URL] = config.getoption("connect")


def pytest_ignore_collect(collection_path):
    """A thin client cannot even import most files."""
    if not programs.over_connect():
        return collection_path.name == "connect" or None
    is_test = collection_path.name.startswith("test_") and collection_path.suffix == ".py"
    return (is_test and "mark.connect" not in collection_path.read_text()) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """`make test` runs the unit tests beside the others, which stay in one process: one Spark job at a time."""
    if hasattr(config, "workerinput"):
        for item in items:
            item.add_marker(pytest.mark.xdist_group("unit" if item.path.parent.name == "unit" else "spark"))


@pytest.fixture(scope="session")
def scratch(tmp_path_factory):
    """Spark's local folder, and everyone's temporary one, so that the leak check knows where to look."""
    folder = str(tmp_path_factory.mktemp("scratch"))
    os.environ.update(SPARK_LOCAL_DIRS=folder, TMPDIR=folder)
    tempfile.tempdir = None
    return folder


@pytest.fixture(scope="session")
def _session(scratch, tmp_path_factory, request):
    os.mkdir(f"{scratch}/viewfs")
    viewfs = {"spark.hadoop.fs.viewfs.mounttable.test.link./data": f"file://{scratch}/viewfs"}
    if programs.over_connect():
        yield from connect_session(tmp_path_factory.mktemp("server"), viewfs)
    else:
        # Only slow tests score with a model. The quick ones show that feeders do without TensorFlow.
        is_slow = all(item.get_closest_marker("slow") for item in request.session.items)
        keras = {f"spark.executorEnv.{pyspark_daemon.WITH_KERAS}": "1"} if is_slow else {}
        yield from classic_session(scratch, viewfs | pyspark_daemon.SETTINGS | keras)


def connect_session(folder, settings):
    from pyspark.sql import SparkSession

    with contextlib.ExitStack() as stack:
        if os.environ[programs.CONNECT_URL] == "own":
            os.environ[programs.CONNECT_URL] = connect_server.start(stack, folder, conf=settings)
            os.environ[connect_server.FOLDER] = str(folder)
        session = SparkSession.builder.remote(os.environ[programs.CONNECT_URL]).getOrCreate()
        stack.callback(session.stop)  # In Spark 4.0 it is no context manager.
        yield session


def classic_session(scratch, settings):
    os.environ["PYSPARK_SUBMIT_ARGS"] = "--driver-memory 2g pyspark-shell"
    from pyspark import SparkConf, SparkContext

    conf = SparkConf().setAll(
        [
            ("spark.ui.enabled", "false"),
            ("spark.ui.showConsoleProgress", "false"),
            ("spark.driver.host", "127.0.0.1"),
            ("spark.sql.shuffle.partitions", "2"),
            ("spark.sql.session.timeZone", "UTC"),
            ("spark.sql.warehouse.dir", f"{scratch}/warehouse"),
            ("spark.executorEnv.PYTHONPATH", programs.PYTHONPATH),
            *settings.items(),
        ]
    )
    # Two cores, and a second try for a task, as on a cluster.
    with SparkContext("local[2,2]", "tests", conf=conf), testing.local_spark() as session:
        del os.environ["PYSPARK_SUBMIT_ARGS"]
        yield session


@pytest.fixture(autouse=True)
def warm_where_slow(request, monkeypatch):
    """Importing Keras would be most of the slow tests' time. The quick ones have the default."""
    is_cold = request.node.get_closest_marker("cold") or programs.over_connect()
    if request.node.get_closest_marker("slow") and not is_cold:
        monkeypatch.setitem(programs.run_defaults(), "keep_warm", 300)


@pytest.fixture(params=["as built", "without the compiled loops"])
def either_build(request, monkeypatch):
    if request.param != "as built":
        monkeypatch.setattr(compiled, "speedups", None)


@pytest.fixture
def no_leaks(scratch):
    check = leaks.Check(scratch)
    yield check
    check.assert_nothing_left()


@pytest.fixture
def spark(_session, no_leaks):
    return _session


@pytest.fixture
def sc(spark):
    """What `TFCluster.run` gets."""
    return spark if programs.over_connect() else spark.sparkContext


@pytest.fixture
def viewfs(scratch, request):
    """A URI that TensorFlow cannot open, and the local folder behind it."""
    name = "".join(filter(str.isalnum, request.node.name))
    return f"viewfs://test/data/{name}", Path(scratch, "viewfs", name)
