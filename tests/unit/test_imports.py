"""Which module may use which: the rules under "Processes" in docs/architecture.md."""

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
    **dict.fromkeys(["_feeder", "_node", "_ml"], SHARED),
    **dict.fromkeys(["_driver", "_worker", "_tasks"], SHARED | {"_ml"}),
    "_in_process": {*SHARED, "_driver", "_feeder", "_node", "_worker"},
}
ENTRY_POINTS = {"_feeder.training", "_feeder.inference", "_node.launch", "_tasks.tfmodel", "_tasks.models"}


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
            allowed = used.partition(".")[0] in {folder, "errors", "_version", *MAY_USE[folder]}
            if not (allowed or (folder == "_driver" and used in ENTRY_POINTS)):
                yield f"{module} imports {used}"
        has_tensorflow = any(re.match(r"(tensorflow|keras)\b", name) for name in names)
        if has_tensorflow and not re.match(
            r"_worker\.(tf_data|keras)\.|_tasks\.(models|inputs)|_ml\.(forward|graph|probe)|compat", module
        ):
            yield f"{module} imports TensorFlow"
        if re.search(r"\._j(vm|sc|df|rdd|broadcast)\b", source) and not re.match(
            r"_driver\.(spark\.|storage\.filesystems)", module
        ):
            yield f"{module} touches the JVM"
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
        ("_wire.frames", "import tfos_feed._wire.transport", "a circle"),
    ],
)
def test_each_import_rule_can_fail(module, line, breach):
    found = breaches({**SOURCES, module: f"{SOURCES[module]}\n{line}"})
    assert any(breach in each for each in found)
