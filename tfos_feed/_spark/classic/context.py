"""What we need to know of the user's Spark context. Nothing here changes it."""

from __future__ import annotations

import math
import os
import socket
from typing import TYPE_CHECKING

from tfos_feed._spark.engine import Deployment, DriverHosts
from tfos_feed._wire import transport

if TYPE_CHECKING:
    from py4j.java_gateway import JavaObject, JVMView
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

_EVERY_IPV4, _EVERY_IPV6 = "0.0.0.0", "::"


def context_of(sc: object) -> SparkContext:
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

    context = sc.sparkContext if isinstance(sc, SparkSession) else sc
    if not isinstance(context, SparkContext):
        raise TypeError(f"sc must be a SparkContext or a SparkSession, not {type(sc).__name__}.")
    if context._jsc is None:
        raise ValueError("The Spark context has been stopped.")
    return context


def jvm_of(owner: SparkContext | SparkSession) -> JVMView:
    assert owner._jvm is not None
    return owner._jvm


def master_of(sc: SparkContext) -> str:
    return str(sc.master)


def setting(sc: SparkContext, name: str) -> str | None:
    value = sc._jsc.sc().conf().get(name, "")
    return str(value) if value else None


def is_on_one_host(sc: SparkContext) -> bool:
    return master_of(sc).startswith("local")


def has_one_jvm(sc: SparkContext) -> bool:
    return is_on_one_host(sc) and not master_of(sc).startswith("local-cluster")


def is_dynamic(sc: SparkContext) -> bool:
    return (setting(sc, "spark.dynamicAllocation.enabled") or "").lower() == "true" and not has_one_jvm(sc)


def driver_is_in_a_container(sc: SparkContext) -> bool:
    """On Kubernetes, the driver's pod submits the job again, in client mode."""
    resubmitted = setting(sc, "spark.kubernetes.submitInDriver") == "true"
    return resubmitted or setting(sc, "spark.submit.deployMode") == "cluster"


def executor_cores(sc: SparkContext) -> int | None:
    """None where an executor has the whole host."""
    cores = None if is_on_one_host(sc) else setting(sc, "spark.executor.cores")
    return int(cores) if cores else 1 if master_of(sc).startswith(("yarn", "k8s")) else None


def gpus_of(sc: SparkContext, owner: str) -> int:
    """How many Spark gives each "executor" or "task", rounded up."""
    return 0 if has_one_jvm(sc) else math.ceil(float(setting(sc, f"spark.{owner}.resource.gpu.amount") or 0))


def deployment(sc: SparkContext, session: SparkSession | None) -> Deployment:
    default_fs = str(hadoop_settings(sc, session).get("fs.defaultFS"))
    return Deployment(
        is_on_one_host=is_on_one_host(sc),
        has_one_jvm=has_one_jvm(sc),
        is_dynamic=is_dynamic(sc),
        allocation_ratio=float(setting(sc, "spark.dynamicAllocation.executorAllocationRatio") or 1),
        releases_cached_executors=bool(setting(sc, "spark.dynamicAllocation.cachedExecutorIdleTimeout")),
        executor_cores=executor_cores(sc),
        gpus_per_executor=gpus_of(sc, "executor"),
        gpus_per_task=gpus_of(sc, "task"),
        environment=dict(sc.environment),
        default_fs="file://" if default_fs == "file:///" else default_fs.rstrip("/"),
    )


def driver_hosts(sc: SparkContext) -> DriverHosts:
    chosen = os.environ.get("TFOS_SERVER_HOST")
    if is_on_one_host(sc) and not chosen:
        return DriverHosts()
    host = (chosen or setting(sc, "spark.driver.host") or "").strip("[]")
    if chosen and _is_local(host):
        return DriverHosts(host, host)
    # A chosen host may be a name for this one from outside, such as a NAT's.
    bound = _EVERY_IPV4 if chosen else (setting(sc, "spark.driver.bindAddress") or host).strip("[]")
    if bound == _EVERY_IPV4 and transport.family_of(host) == socket.AF_INET6:
        return DriverHosts(_EVERY_IPV6, host)  # To Java, 0.0.0.0 means those too.
    return DriverHosts(bound, host)


def _is_local(host: str) -> bool:
    try:
        transport.bind(host, range(1), "").close()
    except OSError:
        return False
    return True


def session_of(sc: object) -> SparkSession | None:
    """The session that was given, or else the one that `df.write` would most likely use, if there is one."""
    from pyspark.sql import SparkSession

    if isinstance(sc, SparkSession):
        return sc
    known = SparkSession._activeSession, SparkSession._instantiatedSession
    return next((each for each in known if each is not None and each._sc is sc), None)


def hadoop_settings(sc: SparkContext, session: SparkSession | None) -> JavaObject:
    """A copy, with what `spark.conf.set` has added."""
    if session is None:
        return jvm_of(sc).org.apache.hadoop.conf.Configuration(sc._jsc.hadoopConfiguration())
    return session._jsparkSession.sessionState().newHadoopConf()
