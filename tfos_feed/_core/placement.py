"""Which node has which role, on which executor, with how many threads and which surroundings."""

import hmac
import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from tfos_feed._core import gpus
from tfos_feed._core.messages import Offer, Role

ONLY_SERVES = ("ps", "evaluator")


def roles(nodes: int, num_ps: int, master_node: str | None, eval_node: bool) -> list[Role]:
    """In TensorFlowOnSpark's order, since programs go by `executor_id`."""
    jobs = ["ps"] * num_ps + [master_node] * bool(master_node) + ["evaluator"] * eval_node
    jobs += ["worker"] * (nodes - len(jobs))
    seen: Counter[str] = Counter()
    result = []
    for executor_id, job in enumerate(map(str, jobs)):
        rank = None if job in ONLY_SERVES else sum(n for j, n in seen.items() if j not in ONLY_SERVES)
        result.append(Role(executor_id, job, seen[job], rank))
        seen[job] += 1
    return result


def admit(
    offer: Offer,
    placed: Mapping[Role, Offer],
    wanted: Sequence[Role],
    executors: int,
    gpus_each: int | None = None,
) -> Role | str:
    """The role for a launch task's node, or the reason to turn it away."""
    vacant = [role for role in wanted if role not in placed]
    if not vacant:
        return "all nodes have started"
    load = Counter((each.host, each.executor) for role, each in placed.items() if role in wanted)
    share, extra = divmod(len(wanted), max(executors, 1))
    here = load[offer.host, offer.executor]
    if here > share or (here == share and sum(n > share for n in load.values()) >= extra):
        return "another executor has fewer nodes"
    needy = [each for role, each in placed.items() if role.job_name != "ps"]
    shares = gpus.place([*needy, offer], gpus_each) if gpus_each else []
    fitting = [role for role in vacant if role.job_name == "ps" or not isinstance(shares, str)]
    return min(fitting, key=lambda role: role.job_name == "ps") if fitting else str(shares)


def threads(role: Role, placed: Mapping[Role, Offer], executor_cores: int | None) -> int:
    offer = placed[role]
    neighbours = [each for each in placed.values() if each.host == offer.host]
    share = offer.cpus // len(neighbours)
    if executor_cores:
        share = min(share, executor_cores // sum(each.executor == offer.executor for each in neighbours))
    return max(share, 1)


def tf_job(job_name: str) -> str:
    """TensorFlow knows a master node only as the chief."""
    return job_name if job_name in (*ONLY_SERVES, "worker") else "chief"


def tf_config(role: Role, cluster_spec: Mapping[str, list[str]]) -> str:
    cluster = {tf_job(job): addresses for job, addresses in cluster_spec.items()}
    task = {"type": tf_job(role.job_name), "index": role.task_index}
    return json.dumps({"cluster": cluster, "task": task})


def past_the_proxy(cluster_spec: Mapping[str, list[str]], env: Mapping[str, str]) -> str:
    """A value for `no_grpc_proxy`. Only gRPC reads that, and then in place of `no_proxy`."""
    before = env.get("no_grpc_proxy", env.get("no_proxy", ""))
    return ",".join(filter(None, dict.fromkeys([before, "localhost", *hosts(cluster_spec)])))


def hosts(cluster_spec: Mapping[str, list[str]]) -> list[str]:
    return [_host(address) for job in cluster_spec.values() for address in job]


def host(role: Role, cluster_spec: Mapping[str, list[str]]) -> str:
    return _host(cluster_spec[role.job_name][role.task_index])


def port(role: Role, cluster_spec: Mapping[str, list[str]]) -> int:
    return int(cluster_spec[role.job_name][role.task_index].rpartition(":")[2])


def tensorboard_path(key: bytes) -> str:
    """TensorBoard has no login, so its pages lie under a path that only the cluster's key leads to."""
    return "/" + hmac.new(key, b"tensorboard", "sha256").hexdigest()[:32]


def host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _host(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def missing(placed: Collection[Role], wanted: Sequence[Role]) -> str:
    started = ", ".join(role.name for role in wanted if role in placed) or "none"
    absent = ", ".join(role.name for role in wanted if role not in placed) or "none"
    count = sum(role in placed for role in wanted)
    return f"{count} of {len(wanted)} nodes started (started: {started}; missing: {absent})."
