"""Which node has which role, on which executor, with which GPUs and how many threads."""

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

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


def admit(offer: Offer, placed: Mapping[Role, Offer], wanted: Sequence[Role], executors: int) -> Role | str:
    """The role for a launch task's node, or the reason to turn it away."""
    vacant = [role for role in wanted if role not in placed]
    if not vacant:
        return "all nodes have started"
    load = Counter((each.host, each.executor) for role, each in placed.items() if role in wanted)
    share, extra = divmod(len(wanted), max(executors, 1))
    here = load[offer.host, offer.executor]
    if here > share or (here == share and sum(n > share for n in load.values()) >= extra):
        return "another executor has fewer nodes"
    taken = {
        gpu
        for role, each in placed.items()
        if each.host == offer.host and role.job_name != "ps"
        for gpu in each.gpus or ()
    }
    clash = taken.intersection(offer.gpus or ())
    fitting = [role for role in vacant if role.job_name == "ps" or not clash]
    if not fitting:
        return f"GPU {', '.join(sorted(clash))} on {offer.host} is taken by another node"
    return min(fitting, key=lambda role: role.job_name == "ps")


def visible(addresses: Sequence[str], already_visible: str | None) -> tuple[str, ...]:
    """Spark's GPU addresses count within CUDA_VISIBLE_DEVICES, where that is set."""
    devices = [each.strip() for each in (already_visible or "").split(",") if each.strip()]
    return tuple(devices[int(a)] if a.isdigit() and int(a) < len(devices) else a for a in addresses)


def gpus(role: Role, placed: Mapping[Role, Offer]) -> tuple[str, ...] | None:
    """The GPUs for a node; None where there are none to hand out.

    Without Spark's scheduling a host's GPUs are split evenly. If there are too few, nobody gets one.
    """
    offer = placed[role]
    if role.job_name == "ps":
        return ()
    if offer.gpus is not None or not offer.host_gpus:
        return offer.gpus
    rivals = sorted(
        other.executor_id
        for other, each in placed.items()
        if (each.host, each.host_gpus) == (offer.host, offer.host_gpus) and other.job_name != "ps"
    )
    share, place = len(offer.host_gpus) // len(rivals), rivals.index(role.executor_id)
    return offer.host_gpus[place * share : (place + 1) * share]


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


def host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def missing(placed: Collection[Role], wanted: Sequence[Role]) -> str:
    started = ", ".join(role.name for role in wanted if role in placed) or "none"
    absent = ", ".join(role.name for role in wanted if role not in placed) or "none"
    count = sum(role in placed for role in wanted)
    return f"{count} of {len(wanted)} nodes started (started: {started}; missing: {absent})."
