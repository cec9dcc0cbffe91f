"""One launch on a cluster: its anchor Job (see `manifests`) and its server pods."""

import math
import secrets
import socket
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import msgspec

from txi_backend.config.server import KubernetesConfig
from txi_backend.core.channel import Channel
from txi_backend.core.display import counted
from txi_backend.core.types import Reporter
from txi_backend.errors import LaunchError
from txi_backend.serving.instance import Exit, Member, local_url, no_usage
from txi_backend.serving.launch import Launch
from txi_backend.serving.lease import Lease
from txi_backend.serving.readiness import died, failure
from txi_backend.serving.runtimes.kubernetes import known_clusters, manifests, watch
from txi_backend.serving.runtimes.kubernetes.api import Cluster, Object
from txi_backend.serving.runtimes.kubernetes.manifests import LOAD, ROLE, SERVER, STAGE, TOKEN
from txi_backend.serving.runtimes.offhost import transfer
from txi_backend.serving.runtimes.offhost.instance import OffHostInstance, Tunnel
from txi_backend.serving.runtimes.offhost.transfer import explain_upload

REMOVAL_TIMEOUT_S = 120.0
LOAD_PODS_TIMEOUT_S = 1200.0


class KubernetesInstance(OffHostInstance):
    runtime = "kubernetes"

    def __init__(self, cluster: Cluster, anchor: Object) -> None:
        metadata = anchor["metadata"]
        self.cluster, self.anchor = cluster, anchor
        self.lease = msgspec.json.decode(metadata["annotations"][manifests.LEASE], type=Lease)
        self.started = self.lease.terms is None or manifests.KEPT in metadata["annotations"]
        self.address = f"http://{metadata['name']}.{metadata['namespace']}.svc:{self.lease.port}"
        self.job: Object = {}
        """The server's Job. Only the process that created it knows it."""
        self.made_at = time.time()
        self._selector = f"{TOKEN}={self.lease.token}"
        self._pod: str | None = None
        self._tunnels: dict[str, Tunnel] = {}

    @property
    def url(self) -> str | None:
        return self._tunnel.url if self._tunnel else self.forward()

    def _carry(self, near: socket.socket) -> None:
        self._pod = self._pod or self._pods()[0]["metadata"]["name"]
        self.cluster.carry(near, self._pod, self.lease.port)

    def _pods(self) -> list[Object]:
        return self.cluster.find("pods", labelSelector=f"{self._selector},{ROLE}={SERVER}")

    @property
    def image_digest(self) -> str | None:
        ids = [watch.statuses(pod).get(SERVER, {}).get("imageID") for pod in self._pods()]
        return next((str(each).rpartition("@")[2] for each in ids if each), None)

    def exit(self) -> Exit | None:
        return _exit(found) if (found := self._pods()) else Exit(None)

    def members(self) -> list[Member]:
        if self.lease.replicas == 1:
            return super().members()
        names = sorted(pod["metadata"]["name"] for pod in self._pods())
        for name in set(names) - self._tunnels.keys():
            self._tunnels[name] = Tunnel(partial(self._carry_to, name))
        return [Member(name, self._tunnels[name].url, (), no_usage, partial(self._exit_of, name)) for name in names]

    def _carry_to(self, pod: str, near: socket.socket) -> None:
        self.cluster.carry(near, pod, self.lease.port)

    def _exit_of(self, name: str) -> Exit | None:
        return _exit(found) if (found := [p for p in self._pods() if p["metadata"]["name"] == name]) else Exit(None)

    def disconnect(self) -> None:
        super().disconnect()
        for tunnel in self._tunnels.values():
            tunnel.close()

    def logs(self, *, tail: int | None = None, follow: bool = False) -> Iterator[bytes]:
        """The log of each replica in turn, with any that failed last. `follow` follows the last one."""
        found = sorted(self._pods(), key=lambda pod: bool((ended := watch.exit_of(pod, SERVER)) and ended.code))
        for pod in found:
            name = pod["metadata"]["name"]
            if len(found) > 1:
                yield f"==> {name} <==\n".encode()
            container = STAGE if watch.state(pod, SERVER, "waiting") is not None else SERVER
            yield from self.cluster.log(name, container, tail=tail, follow=follow and pod is found[-1])

    def renew(self, seconds: float | None) -> None:
        self.cluster.patch_job(self.anchor["metadata"]["name"], self._ending_in(seconds))

    def detach(self) -> None:
        self.stop_renewing()
        lease = self.lease
        change = self._ending_in(lease.expires_at and lease.expires_at - time.time())
        change["metadata"]["annotations"] = {manifests.KEPT: "true"}
        if lease.terms and lease.terms.idle_timeout_s:
            change["spec"]["parallelism"] = 1
        self.cluster.patch_job(self.anchor["metadata"]["name"], change)
        known_clusters.note(lease.token, self.cluster.place, lease.expires_at)

    def _ending_in(self, seconds: float | None) -> Object:
        """The patch that sets the anchor's deadline. It counts from the Job's start, so the clocks need not agree."""
        deadline = None if seconds is None else max(1, math.ceil(time.time() - self.made_at + seconds))
        return {"metadata": {"uid": self.anchor["metadata"]["uid"]}, "spec": {"activeDeadlineSeconds": deadline}}

    def bring_up(self, launch: Launch, timeout_s: float, reporter: Reporter) -> dict[str, float]:
        self.start_renewing()
        seconds: dict[str, float] = defaultdict(float)
        began = last = time.monotonic()
        served: set[str] = set()
        for found, late in watch.poll(self.cluster, self.job, timeout_s, reporter):
            ended = _exit(found)
            fetching = [pod for pod in found if (watch.state(pod, STAGE, "terminated") or {}).get("exitCode") != 0]
            if not ended or ended.code is None:
                for pod in sorted(fetching, key=lambda pod: "deletionTimestamp" in pod["metadata"]):
                    if error := watch.own_failure(self.cluster, pod, STAGE, "fetches the model"):
                        raise error
            if ended:
                raise died(self, ended, f"after {time.monotonic() - began:.0f} s, before it was ready")
            for pod in fetching:
                if pod["metadata"]["uid"] not in served and self._upload(pod, launch, reporter):
                    served.add(pod["metadata"]["uid"])
            step, now = _step(found, launch.replicas), time.monotonic()
            if not step:
                break
            seconds[step] += now - last
            last = now
            if late:
                advice = "If it only needs more time, allow that with --startup-timeout."
                raise failure(self, f"{_STEPS[step]} took more than {timeout_s:g} s.\n  {advice}")
            reporter.progress(_STEPS[step], now - began, None)
        return dict(seconds)

    def _upload(self, pod: Object, launch: Launch, reporter: Reporter) -> bool:
        with ExitStack() as stack:
            if not (channel := watch.connect(self.cluster, pod, STAGE, stack)):
                return False
            explain_upload(watch.log_text(self.cluster, pod, STAGE), "In the pod", reporter)
            uploads = {upload.target: upload for upload in transfer.offered(launch.transfers)}
            try:
                channel.send({target: upload.size for target, upload in uploads.items()})
                wanted = [uploads[target] for target in channel.receive(list[str])]
                sent = transfer.prepare_upload(launch.transfers, wanted, reporter)
                for upload in wanted:
                    with upload.source.open("rb") as file:
                        channel.send_file(file, sent)
                return bool(channel.receive(bool))
            except OSError as error:
                said = watch.log_text(self.cluster, pod, STAGE).rpartition("\n")[2]
                raise LaunchError(f"the upload broke off: {error}. Try again.\n  The pod's last line: {said}") from None

    @contextmanager
    def load_channels(self, count: int, workers: int, reporter: Reporter) -> Iterator[tuple[str, list[Channel]]]:
        """Start a Job of load pods. Yield the server's URL for them and a channel to each; they end when it closes."""
        cluster, lease = self.cluster, self.lease
        settings = KubernetesConfig.model_validate_json(self.anchor["metadata"]["annotations"][manifests.SETTINGS])
        name = f"txi-{lease.token}-load-{secrets.token_hex(3)}"
        manifest = manifests.load_job(settings, name, manifests.labels_of(lease), count, workers)
        job = cluster.create(manifests.owned(manifest, self.anchor))
        channels: dict[str, Channel] = {}
        with ExitStack() as stack:
            stack.callback(self._delete_if_possible, job)
            reporter.say(f"Starting {counted(count, 'load pod')}")
            for found, late in watch.poll(cluster, job, LOAD_PODS_TIMEOUT_S, reporter):
                for pod in found:
                    if error := watch.own_failure(cluster, pod, LOAD, "sends the load"):
                        raise error
                # A pod that has answered expects work soon, so connect to none until all of them run.
                if sum(watch.state(pod, LOAD, "running") is not None for pod in found) == count:
                    for pod in found:
                        if (uid := pod["metadata"]["uid"]) not in channels and (
                            channel := watch.connect(cluster, pod, LOAD, stack)
                        ):
                            channels[uid] = channel
                if len(channels) == count:
                    break
                if late:
                    raise LaunchError(f"the load pods did not start in time. See `kubectl describe job {name}`.")
            for service in cluster.find("services", labelSelector=self._selector):
                yield local_url(service["spec"]["clusterIP"], lease.port), list(channels.values())
                return
            raise LaunchError(f"the Service of {lease.name} is gone. Start the endpoint again.")

    def _delete_if_possible(self, job: Object) -> None:
        with suppress(LaunchError):  # Its pods end when their channels close, and the cluster then removes it.
            self.cluster.delete_job(job)

    def remove(self) -> None:
        self.disconnect()
        self.cluster.delete_job(self.anchor)
        deadline = time.monotonic() + REMOVAL_TIMEOUT_S + (self.lease.stop_s if self.lease.terms else 0)
        for kind in ("jobs", "services", "pods"):  # The GPU is free only when the pod has gone.
            while self.cluster.find(kind, labelSelector=self._selector):
                if time.monotonic() > deadline:
                    raise LaunchError(
                        f"the cluster is slow to remove it. See `kubectl get {kind} -l {self._selector}`."
                    )
                time.sleep(0.2)
        known_clusters.forget(self.lease.token)


def _exit(found: list[Object]) -> Exit | None:
    """How the launch ended, once any replica has. The Job then deletes the others, so prefer a real exit code."""
    ends = [ended for pod in found if (ended := watch.exit_of(pod, SERVER))]
    return max(ends, key=lambda ended: ended.code is not None, default=None)


_STEPS = {
    "start": "Scheduling the pod",
    "pull": "Pulling the images",
    "download": "Fetching the model",
    "ready": "Waiting for the server",
}


def _step(found: list[Object], replicas: int) -> str | None:
    """The step that the slowest pod has reached, or None when all are ready."""
    if len(found) < replicas or not all(pod["spec"].get("nodeName") for pod in found):
        return "start"
    if any(watch.state(pod, STAGE, "running") for pod in found):
        return "download"
    if not all(watch.state(pod, SERVER, "running") for pod in found):
        return "pull"
    return None if all(watch.statuses(pod)[SERVER]["ready"] for pod in found) else "ready"
