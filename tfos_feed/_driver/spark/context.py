"""What we need to know of the user's Spark context. Nothing here changes it."""

import os
import re
import time
from typing import Any

from tfos_feed._core import options

EXECUTOR_SECONDS = 60.0  # How long we wait for executors that were asked for, before we make do.


def context_of(sc: Any) -> Any:
    if type(sc).__module__.startswith("pyspark.sql.connect"):
        raise TypeError(
            "A Spark Connect session is not supported: the nodes have to reach the driver's own process, and "
            "Connect has no SparkContext. Use spark-submit, or a session built without .remote()."
        )
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

    context = sc.sparkContext if isinstance(sc, SparkSession) else sc
    if not isinstance(context, SparkContext):
        raise TypeError(f"sc must be a SparkContext or a SparkSession, not {type(sc).__name__}.")
    if is_stopped(context):
        raise ValueError("The Spark context has been stopped.")
    return context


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


def driver_hosts(sc: Any) -> tuple[str, str]:
    """The address to listen on, and the one to give out."""
    chosen = os.environ.get("TFOS_SERVER_HOST")
    if is_on_one_host(sc) and not chosen:
        return "127.0.0.1", "127.0.0.1"
    host = (chosen or setting(sc, "spark.driver.host") or "").strip("[]")
    # A chosen host may be a name for this one from outside, such as a NAT's.
    return "0.0.0.0" if chosen and not _is_local(host) else host if chosen else _bind_address(sc, host), host


def _bind_address(sc: Any, host: str) -> str:
    return (setting(sc, "spark.driver.bindAddress") or host).strip("[]")


def _is_local(host: str) -> bool:
    from tfos_feed._wire import transport

    try:
        transport.bind(host, range(1), "").close()
    except OSError:
        return False
    return True


def default_fs(sc: Any) -> str:
    name = str(sc._jsc.hadoopConfiguration().get("fs.defaultFS"))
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
    """How many executors the application has asked for, as far as its settings tell."""
    if local_cluster := re.match(r"local-cluster\[\s*(\d+)", sc.master):
        return int(local_cluster[1])
    if has_one_jvm(sc) or is_dynamic(sc):
        return 1
    most, each = setting(sc, "spark.cores.max"), setting(sc, "spark.executor.cores")
    if sc.master.startswith("spark://"):
        return max(int(most) // int(each), 1) if most and each else 1
    return int(setting(sc, "spark.executor.instances") or 2)


def task_slots(sc: Any) -> int:
    scala = sc._jsc.sc()
    return int(scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile()))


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
    while (
        task_slots(sc) < wanted and live_executors(sc) < asked_executors(sc) and time.monotonic() < deadline
    ):
        time.sleep(0.1)
    return task_slots(sc)
