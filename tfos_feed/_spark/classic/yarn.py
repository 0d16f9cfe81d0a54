"""Puts the error that ends a driver into YARN's diagnostics. Spark itself gives those only Python's exit code."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfos_feed._core.log import log

if TYPE_CHECKING:
    from py4j.java_gateway import JVMView

_MOST_CHARACTERS = 8000


def fail_the_attempt(jvm: JVMView, error: BaseException) -> None:
    """The application master ends with this, so it has to be the last thing that the driver does."""
    try:
        module = getattr(getattr(jvm.org.apache.spark.deploy.yarn, "ApplicationMaster$"), "MODULE$")
        master = getattr(module, "org$apache$spark$deploy$yarn$ApplicationMaster$$master")()
        failed = jvm.org.apache.hadoop.yarn.api.records.FinalApplicationStatus.FAILED
        master.finish(failed, 1, f"{type(error).__name__}: {error}"[:_MOST_CHARACTERS])
    except Exception as problem:
        log.debug("The error may not have reached YARN's diagnostics: %s", problem)
