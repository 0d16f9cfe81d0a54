"""What we need to know of the user's Spark context. Nothing here changes it."""

import os
import re
import socket
import sys
import time
from typing import Any

from tfos_feed._core import options
from tfos_feed._wire import transport

EXECUTOR_SECONDS = 60.0  # How long we wait for executors that were asked for, before we make do.
_EVERY_IPV4, _EVERY_IPV6 = "0.0.0.0", "::"


def context_of(sc: Any) -> Any:
    if type(sc).__module__.startswith("pyspark.sql.connect"):
        raise TypeError(
            "A Spark Connect session is not supported: the nodes have to reach the driver's own process, and "
            "Connect has no SparkContext. Set spark.api.mode to classic, and build the session without .remote(), "
            "--remote or SPARK_REMOTE."
        )
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

    context = sc.sparkContext if isinstance(sc, SparkSession) else sc
    if not isinstance(context, SparkContext):
        raise TypeError(f"sc must be a SparkContext or a SparkSession, not {type(sc).__name__}.")
    if is_stopped(context):
        raise ValueError("The Spark context has been stopped.")
    return context


def session_of_frame(dataset: Any) -> Any:
    """That of what a pipeline stage has been given."""
    if not hasattr(type(dataset), "sparkSession"):
        is_pandas = type(dataset).__module__.startswith("pandas")
        cure = " Convert it with spark.createDataFrame(frame)." if is_pandas else ""
        cure = " Convert it with frame.to_spark()." if hasattr(type(dataset), "to_spark") else cure
        kind = "a pandas DataFrame" if is_pandas else f"a {type(dataset).__name__}"
        raise TypeError(f"A stage takes a Spark DataFrame, and this is {kind}.{cure}")
    context_of(dataset.sparkSession)
    return dataset.sparkSession


def is_stopped(sc: Any) -> bool:
    return sc._jsc is None


def take_broadcasts(sc: Any) -> dict[int, Any]:
    """Those that have been pickled since the last call, by id."""
    found = {each._jbroadcast.id(): each for each in sc._pickled_broadcast_vars}
    sc._pickled_broadcast_vars.clear()
    return found


def setting(sc: Any, name: str) -> str | None:
    value = sc._jsc.sc().conf().get(name, "")
    return str(value) if value else None


def is_on_one_host(sc: Any) -> bool:
    return bool(sc.master.startswith("local"))


def has_one_jvm(sc: Any) -> bool:
    return is_on_one_host(sc) and not sc.master.startswith("local-cluster")


def is_dynamic(sc: Any) -> bool:
    return (setting(sc, "spark.dynamicAllocation.enabled") or "").lower() == "true" and not has_one_jvm(sc)


def driver_is_in_a_container(sc: Any) -> bool:
    """On Kubernetes, the driver's pod submits the job again, in client mode."""
    resubmitted = setting(sc, "spark.kubernetes.submitInDriver") == "true"
    return resubmitted or setting(sc, "spark.submit.deployMode") == "cluster"


def application_attempt(sc: Any) -> tuple[str, str] | None:
    """The application's id and its attempt's, where the cluster manager starts a failed driver again."""
    attempt = sc._jsc.sc().applicationAttemptId()
    return (str(sc.applicationId), str(attempt.get())) if attempt.isDefined() else None


def executor_cores(sc: Any) -> int | None:
    """None where an executor has the whole host."""
    cores = None if is_on_one_host(sc) else setting(sc, "spark.executor.cores")
    return int(cores) if cores else 1 if sc.master.startswith(("yarn", "k8s")) else None


def schedules_gpus(sc: Any) -> bool:
    return not has_one_jvm(sc) and bool(setting(sc, "spark.executor.resource.gpu.amount"))


def gpus_by_executor(sc: Any) -> dict[str, tuple[str, ...]]:
    if not schedules_gpus(sc):
        return {}
    backend = sc._jsc.sc().schedulerBackend()
    ids = backend.getExecutorIds().mkString(",").split(",")
    found = {each: backend.getExecutorAvailableResources(each).get("gpu") for each in ids}
    return {each: tuple(gpus.get().addresses()) for each, gpus in found.items() if gpus.isDefined()}


def driver_hosts(sc: Any) -> tuple[str, str]:
    """The address to listen on, and the one to give out."""
    chosen = os.environ.get("TFOS_SERVER_HOST")
    if is_on_one_host(sc) and not chosen:
        return "127.0.0.1", "127.0.0.1"
    host = (chosen or setting(sc, "spark.driver.host") or "").strip("[]")
    if chosen and _is_local(host):
        return host, host
    # A chosen host may be a name for this one from outside, such as a NAT's.
    bound = _EVERY_IPV4 if chosen else (setting(sc, "spark.driver.bindAddress") or host).strip("[]")
    if bound == _EVERY_IPV4 and transport.family_of(host) == socket.AF_INET6:
        return _EVERY_IPV6, host  # To Java, 0.0.0.0 means those too.
    return bound, host


def _is_local(host: str) -> bool:
    try:
        transport.bind(host, range(1), "").close()
    except OSError:
        return False
    return True


def session_of(sc: Any) -> Any:
    """The session that was given, or else the one that `df.write` would most likely use, if there is one."""
    from pyspark.sql import SparkSession

    if isinstance(sc, SparkSession):
        return sc
    known = SparkSession._activeSession, SparkSession._instantiatedSession
    return next((each for each in known if each is not None and each._sc is sc), None)


def hadoop_settings(sc: Any, session: Any) -> Any:
    """A copy, with what `spark.conf.set` has added."""
    if session is None:
        return sc._jvm.org.apache.hadoop.conf.Configuration(sc._jsc.hadoopConfiguration())
    return session._jsparkSession.sessionState().newHadoopConf()


def default_fs(sc: Any) -> str:
    name = str(hadoop_settings(context_of(sc), session_of(sc)).get("fs.defaultFS"))
    return "file://" if name == "file:///" else name.rstrip("/")


def heartbeat_timeout() -> float:
    text = os.environ.get("TFOS_HEARTBEAT_TIMEOUT", "60")
    try:
        return max(options.seconds("TFOS_HEARTBEAT_TIMEOUT", float(text)), 1.0)
    except ValueError:
        raise ValueError(
            f"TFOS_HEARTBEAT_TIMEOUT must be a positive number of seconds, not {text!r}."
        ) from None


def live_executors(sc: Any) -> int:
    return 1 if has_one_jvm(sc) else len(sc._jsc.sc().statusTracker().getExecutorInfos()) - 1


def asked_executors(sc: Any) -> int:
    """How many executors the application has asked for, or may ask for, as far as its settings tell."""
    if local_cluster := re.match(r"local-cluster\[\s*(\d+)", sc.master):
        return int(local_cluster[1])
    if has_one_jvm(sc):
        return 1
    most, each = setting(sc, "spark.cores.max"), setting(sc, "spark.executor.cores")
    if is_dynamic(sc):
        limit = int(setting(sc, "spark.dynamicAllocation.maxExecutors") or sys.maxsize)
        return max(min(limit, int(most) // int(each)), 1) if most and each else limit
    if sc.master.startswith("spark://"):
        return max(int(most) // int(each), 1) if most and each else 1
    return int(setting(sc, "spark.executor.instances") or 2)


def task_slots(sc: Any) -> int:
    scala = sc._jsc.sc()
    return int(scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile()))


def slots_per_executor(sc: Any) -> int:
    scala = sc._jsc.sc()
    planned = int(scala.resourceProfileManager().defaultResourceProfile().maxTasksPerExecutor(scala.conf()))
    return max(planned, -(-task_slots(sc) // max(live_executors(sc), 1)))


def use_of_slots(sc: Any, tag: str) -> tuple[set[int], int]:
    """The stages, of anyone's jobs, that have tasks to run and none running; and the running tasks with that tag."""
    try:
        queue = sc._jsc.sc().taskScheduler().rootPool().getSortedTaskSetQueue()
        if (count := queue.size()) < 2:
            return set(), queue.apply(0).runningTasks() if count else 0
        running = [(each, each.runningTasks()) for each in map(queue.apply, range(count))]
        return {each.stageId() for each, tasks in running if not (tasks or each.isZombie())}, sum(
            tasks
            for each, tasks in running
            if tag in each.taskSet().properties().getProperty("spark.job.tags", "")
        )
    except Exception:
        return {-1}, 0  # To give way is never wrong, only slower.


def settled_task_slots(sc: Any, wanted: int) -> int:
    """The task slots, once there are enough or the executors that were asked for have had time to come."""
    deadline = time.monotonic() + EXECUTOR_SECONDS
    asked = 1 if is_dynamic(sc) else asked_executors(sc)
    while task_slots(sc) < wanted and live_executors(sc) < asked and time.monotonic() < deadline:
        time.sleep(0.1)
    return task_slots(sc)
