"""What Spark's settings say of the cluster."""

import math
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tfos_feed._spark.engine import Deployment


@dataclass(frozen=True)
class Settings:
    get: Callable[[str], str | None]

    @property
    def master(self) -> str:
        return self.get("spark.master") or ""

    @property
    def is_on_one_host(self) -> bool:
        return self.master.startswith("local")

    @property
    def local_cluster(self) -> tuple[int, int] | None:
        """Its executors, and the cores of each."""
        found = re.match(r"local-cluster\[\s*(\d+)\s*,\s*(\d+)", self.master)
        return (int(found[1]), int(found[2])) if found else None

    @property
    def has_one_jvm(self) -> bool:
        return self.is_on_one_host and not self.local_cluster

    @property
    def is_dynamic(self) -> bool:
        return (self.get("spark.dynamicAllocation.enabled") or "").lower() == "true" and not self.has_one_jvm

    @property
    def driver_is_in_a_container(self) -> bool:
        """On Kubernetes, the driver's pod submits the job again, in client mode."""
        resubmitted = self.get("spark.kubernetes.submitInDriver") == "true"
        return resubmitted or self.get("spark.submit.deployMode") == "cluster"

    @property
    def executor_cores(self) -> int | None:
        """None where an executor has the whole host."""
        cores = None if self.is_on_one_host else self.get("spark.executor.cores")
        return int(cores) if cores else 1 if self.master.startswith(("yarn", "k8s")) else None

    @property
    def executors_asked_for(self) -> int:
        if self.local_cluster:
            return self.local_cluster[0]
        if self.has_one_jvm:
            return 1
        most, each = self.get("spark.cores.max"), self.get("spark.executor.cores")
        by_cores = max(int(most) // int(each), 1) if most and each else None
        if self.is_dynamic:
            limit = int(self.get("spark.dynamicAllocation.maxExecutors") or sys.maxsize)
            return min(limit, by_cores or limit)
        if self.master.startswith("spark://"):
            return by_cores or 1
        return int(self.get("spark.executor.instances") or 2)

    def gpus_of(self, owner: str) -> int:
        """How many Spark gives each "executor" or "task", rounded up."""
        amount = self.get(f"spark.{owner}.resource.gpu.amount")
        return 0 if self.has_one_jvm else math.ceil(float(amount or 0))

    def deployment(self, environment: Mapping[str, str]) -> Deployment:
        return Deployment(
            is_on_one_host=self.is_on_one_host,
            has_one_jvm=self.has_one_jvm,
            is_dynamic=self.is_dynamic,
            allocation_ratio=float(self.get("spark.dynamicAllocation.executorAllocationRatio") or 1),
            releases_cached_executors=bool(self.get("spark.dynamicAllocation.cachedExecutorIdleTimeout")),
            executor_cores=self.executor_cores,
            gpus_per_executor=self.gpus_of("executor"),
            gpus_per_task=self.gpus_of("task"),
            environment=environment,
        )


def under(prefix: str, settings: Mapping[str, str]) -> dict[str, str]:
    """Those that start with it, by the rest of their names."""
    return {name.removeprefix(prefix): value for name, value in settings.items() if name.startswith(prefix)}
