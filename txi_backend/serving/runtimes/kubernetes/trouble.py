"""Why pods do not run, from their status and the cluster's events."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from txi_backend.serving.runtimes.base import Exit
from txi_backend.serving.runtimes.kubernetes.cluster import Object

AUTOSCALER_S = 12.0
"""An autoscaler looks for pending pods every ten seconds."""
_NOT_PULLED = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_SHORT_OF = {
    r"Insufficient \S+/gpu": "No node has that many such GPUs free. Ask for fewer, wait, or check the device plugin.",
    r"persistentvolumeclaim|PersistentVolumeClaim": "Check kubernetes.cache_claim and `kubectl get pvc`.",
    r"node affinity/selector": "Check kubernetes.node_selector against `kubectl get nodes --show-labels`.",
    r"taint": "Add kubernetes.tolerations for that taint.",
    r"Insufficient": "Lower memory_limit, replicas or --pods, or wait for room.",
}


@dataclass(frozen=True)
class Trouble:
    cause: str
    remedy: str
    patience_s: float = 0
    """How long it may last before it is a failure."""
    wants_room: bool = False


def statuses(pod: Object) -> dict[str, Object]:
    status = pod["status"]
    return {
        each["name"]: each for each in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    }


def state(pod: Object, container: str, name: str) -> Object | None:
    """`name` is waiting, running or terminated."""
    found: Object | None = statuses(pod).get(container, {}).get("state", {}).get(name)
    return found


def exit_of(pod: Object, container: str) -> Exit | None:
    if pod["metadata"].get("deletionTimestamp"):
        return Exit(None)
    if ended := state(pod, container, "terminated"):
        return Exit(ended["exitCode"], ended.get("reason") == "OOMKilled")
    return Exit(None) if pod["status"].get("phase") == "Failed" else None


def of_job(events: Sequence[Object]) -> Trouble | None:
    """For a Job that lacks pods."""
    for event in events:
        if event.get("reason") == "FailedCreate":
            quota = "exceeded quota" in event["message"]
            remedy = "Ask for less, or for more quota." if quota else "Use a namespace whose policies allow this pod."
            if "must specify" in event["message"]:
                remedy = (
                    "Set kubernetes.resources, and give the namespace a LimitRange with defaults for txi's other pods."
                )
            return Trouble(f"the cluster forbids the pod: {event['message']}", remedy, 2, wants_room=quota)
    return None


def of_pod(pod: Object, events: Sequence[Object]) -> Trouble | None:
    status, said = pod["status"], {event.get("reason"): event.get("message", "") for event in events}
    if status.get("reason") and status.get("phase") == "Failed":
        cause = f"the node ended the pod ({status['reason']}): {status.get('message', '')}"
        return Trouble(cause, "Check the node with `kubectl describe node`; a large model needs a cache_claim.")
    for condition in status.get("conditions", ()):
        if (condition.get("type"), condition.get("status")) == ("DisruptionTarget", "True"):
            cause = f"the cluster took the pod away ({condition.get('reason')}): {condition.get('message', '')}"
            return Trouble(cause, "Try again, or choose steadier nodes with kubernetes.node_selector.")
        if condition.get("reason") == "Unschedulable":
            message = condition.get("message", "").partition(" preemption:")[0].partition(" no new claims")[0]
            if said.keys() & {"TriggeredScaleUp", "Nominated"} or status.get("nominatedNodeName"):
                return Trouble(f"a node is on its way: {message}", "Allow more with --startup-timeout.", float("inf"))
            remedies = [text for sign, text in _SHORT_OF.items() if re.search(sign, message)]
            remedy = next(iter(remedies), "See `kubectl get nodes`.")
            patience_s = 0 if "NotTriggerScaleUp" in said else AUTOSCALER_S
            return Trouble(f"the pod is unschedulable: {message}", remedy, patience_s, wants_room=True)
    for name, container in statuses(pod).items():
        waiting = state(pod, name, "waiting") or {}
        reason, message = waiting.get("reason", ""), waiting.get("message", "")
        if reason in _NOT_PULLED:
            return _not_pulled(name, container["image"], reason, message)
        if reason.endswith("Error"):
            return Trouble(f"the container cannot start ({reason}): {message}", "Check `volumes` and the cache.", 10)
        ended = state(pod, name, "terminated") or {}
        if ended.get("reason") == "StartError":
            return Trouble(f"the container cannot start: {ended.get('message')}", "Check the image and --engine.")
    if not any("waiting" not in container["state"] for container in statuses(pod).values()):
        for reason in ("FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox"):
            if reason in said and not said.keys() & {"Pulling", "Pulled"}:
                remedy = "Check the cache and `volumes`; several nodes can share only a ReadWriteMany claim."
                return Trouble(f"the pod cannot start ({reason}): {said[reason]}", remedy, 120)
    return None


def _not_pulled(container: str, image: str, reason: str, message: str) -> Trouble:
    if reason != "ErrImageNeverPull":
        remedy = "Check the image's name and tag, and kubernetes.pull_secrets if it is private."
        return Trouble(f"the node could not pull {image}: {message}", remedy)
    kind, setting = ("server", "--image") if container == "server" else ("client", "kubernetes.client_image")
    return Trouble(
        f"the node lacks {image}, which is published nowhere",
        f"Run `txi image build {kind} -t REGISTRY/{image}` and `docker push` that tag, then name it in {setting}.",
    )
