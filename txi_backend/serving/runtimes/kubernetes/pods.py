"""Waits on the pods of one Job, and reaches into them."""

import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack

from txi_backend import __version__, frames
from txi_backend.config.secrets import mask
from txi_backend.config.values import Reporter
from txi_backend.errors import LaunchError
from txi_backend.serving.afar.tunnel import Tunnel
from txi_backend.serving.runtimes.kubernetes import trouble
from txi_backend.serving.runtimes.kubernetes.cluster import Cluster, Object
from txi_backend.serving.runtimes.kubernetes.manifests import OWNER, SERVER, STAGE, TOKEN

SILENCE_S = 120.0


def watch(cluster: Cluster, job: Object, timeout_s: float, reporter: Reporter) -> Iterator[tuple[list[Object], bool]]:
    """The Job's pods again and again, and whether time is up. Raises once it is clear that they will not run."""
    name, wanted = job["metadata"]["name"], job["spec"]["parallelism"]
    began = last = time.monotonic()
    spent, since, told = 0.0, None, None
    while True:
        pods = cluster.find("pods", labelSelector=f"job-name={name}")
        if len(pods) < wanted and not cluster.find("jobs", fieldSelector=f"metadata.name={name}"):
            raise LaunchError("the launch was removed as it started, by `txi down`, its time limit or something else.")
        found = trouble.of_job(_events(cluster, job)) if len(pods) < wanted else None
        for pod in pods:
            found = found or trouble.of_pod(pod, _events(cluster, pod) if pod["status"]["phase"] == "Pending" else ())
        now = time.monotonic()
        queued = bool(found and found.wants_room and _room_will_come(cluster, job))
        # A download has a deadline of its own, for a stall.
        spent += 0 if any(trouble.state(pod, STAGE, "running") for pod in pods) else now - last
        since, last = (since or now) if found and not queued else None, now
        if found and ((since and now - since >= found.patience_s) or spent > timeout_s):
            raise LaunchError(mask(f"{found.cause.rstrip('.,')}.\n  Next step: {found.remedy}"))
        if found and found.cause != told:
            reporter.say(mask(f"Waiting{' for an earlier variant to end' * queued}, because {found.cause}"))
            told = found.cause
        yield pods, spent > timeout_s
        time.sleep(min(0.2 + (now - began) / 100, 2))


def _events(cluster: Cluster, about: Object) -> list[Object]:
    return cluster.find("events", fieldSelector=f"involvedObject.uid={about['metadata']['uid']}")


def _room_will_come(cluster: Cluster, job: Object) -> bool:
    """Whether another launch of this process holds a node, as under --parallel."""
    labels = job["metadata"]["labels"]
    others = cluster.find("pods", labelSelector=f"{OWNER}={labels[OWNER]},{TOKEN}!={labels[TOKEN]}")
    return any(pod["spec"].get("nodeName") and not trouble.state(pod, SERVER, "terminated") for pod in others)


def log_text(cluster: Cluster, pod: Object, container: str) -> str:
    return mask(b"".join(cluster.log(pod["metadata"]["name"], container, tail=20)).decode(errors="replace").strip())


def own_failure(cluster: Cluster, pod: Object, container: str, doing: str) -> LaunchError | None:
    """For a container of the client image that has ended badly."""
    if not (ended := trouble.exit_of(pod, container)) or ended.code == 0:
        return None
    log = log_text(cluster, pod, container)
    cause = "was removed" if ended.code is None else "ran out of memory" if ended.oom_killed else "failed"
    stale = "\n  Next step: Build and push the client image again." if "No such command" in log else ""
    return LaunchError(f"the pod that {doing} {cause}." + "".join(f"\n    {line}" for line in log.splitlines()) + stale)


def call(cluster: Cluster, pod: Object, container: str, stack: ExitStack) -> frames.Line | None:
    """A line to the txi in a container, or None while that is not waiting for one."""
    if not trouble.state(pod, container, "running") or frames.WAITING not in log_text(cluster, pod, container):
        return None
    tunnel = Tunnel(lambda near: cluster.carry(near, pod["metadata"]["name"], frames.POD_PORT))
    stack.callback(tunnel.close)
    try:
        line = frames.Line(socket.create_connection(("127.0.0.1", tunnel.port)), SILENCE_S)
        stack.callback(line.close)
        version = line.receive(str)
    except OSError as error:
        raise LaunchError(
            mask(f"cannot port-forward to {pod['metadata']['name']}: {tunnel.failure or error}.\n")
            + "  Check that `kubectl port-forward` works, and that no proxy on the way blocks WebSockets."
        ) from None
    if version != __version__:
        raise LaunchError(
            f"the client image has txi {version}, and this is {__version__}. "
            "Build and push it again with `txi image build client`, and set kubernetes.client_image."
        )
    return line
