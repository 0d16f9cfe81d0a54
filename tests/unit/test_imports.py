"""Which module may use which: the rules under "The code" in docs/architecture.md."""

import ast
import graphlib
import re

import pytest
from programs import ROOT

SOURCES = {
    ".".join(file.relative_to(ROOT / "tfos_feed").with_suffix("").parts): file.read_text()
    for pattern in ("*.py", "*.pyi")
    for file in (ROOT / "tfos_feed").rglob(pattern)
}
SHARED = {"_core", "_wire", "_columns", "_host"}
MAY_USE = {
    "_core": set(),
    "_host": {"_core"},
    "_wire": {"_core"},
    "_columns": {"_core", "_wire"},
    "_feeder": SHARED,
    "_node": SHARED,
    "_worker": SHARED | {"_tfos.next_batch", "_tfos.row_queue"},
    "_tensorflow": SHARED | {"_worker"},
    "_spark": SHARED | {"_feeder"},
    "_driver": SHARED
    | {"_node.launch", "_spark.engine", "_spark.files", "_spark.inputs", "_spark.job", "_spark.ports"},
    "_tfrecords": SHARED | {"_driver", "_spark"},
    "_ml": SHARED | {"TFCluster", "_driver", "_spark", "_tensorflow", "_tfrecords.example_pb2", "_worker"},
    "_tfos": SHARED | {"TFCluster", "_driver", "_ml", "_spark", "_worker"},
}
# The worker's entry point hands the framework to a core that does not know it.
EXCEPTIONS = {("_worker.main", "_tensorflow.framework")}


def is_in(module, packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def imports(tree):
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            yield from imports(node)


def module_of(name):
    short = name.partition(".")[2]
    return next((each for each in (short, short.rpartition(".")[0]) if each in SOURCES), "__init__")


def breaches(sources):
    graph = {}
    for module, source in sources.items():
        folder, names = module.partition(".")[0], set(imports(ast.parse(source)))
        graph[module] = {module_of(name) for name in names if name.startswith("tfos_feed")}
        for used in graph[module] if folder in MAY_USE else ():
            allowed = {folder, "errors", "_version", *MAY_USE[folder]}
            if not is_in(used, allowed) and (module, used) not in EXCEPTIONS:
                yield f"{module} imports {used}"
        if not is_in(module, ["_spark"]) and any(
            is_in(used, ["_spark.classic", "_spark.connect"]) for used in graph[module]
        ):
            yield f"{module} knows which engine it has"
        has_tensorflow = any(is_in(name, ["tensorflow", "keras"]) for name in names)
        if has_tensorflow and not is_in(module, ["_tensorflow", "_ml", "compat"]):
            yield f"{module} imports TensorFlow"
        if re.search(r"\._j(vm|sc|df|rdd|broadcast)\b", source) and not is_in(
            module, ["_spark.classic", "_spark.hadoop"]
        ):
            yield f"{module} touches the JVM"
        if re.search(r"sql\.connect|is_remote", source) and not is_in(
            module, ["_spark.connect", "_spark.engines"]
        ):
            yield f"{module} branches on Spark Connect"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"a circle: {error.args[1]}"


def test_the_import_rules_hold():
    assert list(breaches(SOURCES)) == []


@pytest.mark.parametrize(
    ("module", "line", "breach"),
    [
        ("_core.steps", "from tfos_feed._wire import frames", "imports _wire.frames"),
        ("_node.output", "def f():\n  from tfos_feed._worker.link import Link", "imports _worker.link"),
        ("_driver.console", "from tfos_feed._node.keeper import main", "imports _node.keeper"),
        ("_worker.main", "from tfos_feed import util", "imports util"),
        ("_worker.feed", "import tensorflow as tf", "TensorFlow"),
        ("_driver.cluster", "sc._jsc", "JVM"),
        ("_tfos.parallel", "import tfos_feed._spark.classic.jobs", "which engine"),
        ("_ml.job", "from pyspark.sql import is_remote", "Spark Connect"),
        ("_wire.frames", "import tfos_feed._wire.transport", "a circle"),
    ],
)
def test_each_import_rule_can_fail(module, line, breach):
    found = breaches({**SOURCES, module: f"{SOURCES[module]}\n{line}"})
    assert any(breach in each for each in found)
