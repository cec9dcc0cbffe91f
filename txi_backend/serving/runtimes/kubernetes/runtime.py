"""Creates a launch's objects in one namespace, and finds them again. The anchor's annotations are the only state."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import msgspec

from txi_backend.config.server import ServerConfig
from txi_backend.core.types import Notice, Reporter
from txi_backend.errors import InputError, LaunchError, TxiError
from txi_backend.serving.facts import Host
from txi_backend.serving.launch import Launch
from txi_backend.serving.lease import Lease, current_user
from txi_backend.serving.runtimes.base import Runtime, Unreachable
from txi_backend.serving.runtimes.kubernetes import known_clusters, manifests
from txi_backend.serving.runtimes.kubernetes.api import Cluster
from txi_backend.serving.runtimes.kubernetes.deployment import deployment
from txi_backend.serving.runtimes.kubernetes.instance import KubernetesInstance
from txi_backend.serving.runtimes.kubernetes.known_clusters import Place
from txi_backend.serving.runtimes.offhost.instance import allowance_s
from txi_backend.serving.runtimes.offhost.transfer import hub_access


class KubernetesRuntime(Runtime):
    export_downloads_model = True
    deployment = staticmethod(deployment)

    def __init__(self, place: Place) -> None:
        self.cluster = Cluster(place)

    @classmethod
    def open(cls, address: str = "") -> Runtime:
        return cls(msgspec.json.decode(address, type=Place) if address else Place())

    @property
    def address(self) -> str:
        return msgspec.json.encode(self.cluster.place).decode()

    @classmethod
    def observe(cls, config: ServerConfig, host: Host) -> tuple[Host, Runtime]:
        """Take the facts from the config alone, so that planning needs no cluster."""
        settings = config.kubernetes
        arch = settings.node_selector.get("kubernetes.io/arch", "amd64")
        return replace(host, arch=arch), cls(Place(None, settings.context, settings.namespace))

    @classmethod
    def adapt(cls, launch: Launch, config: ServerConfig, host: Host) -> Launch:
        settings, placement = config.kubernetes, launch.placement
        notes, warnings = list(launch.notes), list(launch.warnings)
        if settings.cache_claim and settings.cache_path:
            raise InputError("kubernetes has both cache_claim and cache_path. Drop one of them.")
        if settings.cache_path and not settings.cache_path.startswith("/"):
            raise InputError("kubernetes.cache_path is a path on the node, so it must be absolute.")
        if not (settings.cache_claim or settings.cache_path):
            notes.append("Each pod fetches the model again. Set kubernetes.cache_claim or cache_path to keep it.")
        if others := [node for node in config.devices or () if "/dev/kfd" not in node and "/dev/dri" not in node]:
            raise InputError(f"a pod cannot be handed the device {others[0]}. Drop it, and ask for GPUs with --gpus N.")
        named = config.device_ids is not None or config.devices or placement.request_ids
        if placement.vendor and (named or "all" in str(config.gpus).lower()):
            chosen = (
                f"The scheduler picks the GPUs, so the pod only asks for {placement.count}. Say how many with --gpus N."
            )
            warnings.append(Notice("ignored_setting", chosen))
        if (launch.publish_host, launch.publish_port) != ("127.0.0.1", None):
            inside = "host and ports have no effect: the server is a Service inside the cluster. See `txi forward`."
            warnings.append(Notice("ignored_setting", inside))
        return replace(launch, notes=tuple(notes), warnings=tuple(warnings))

    @classmethod
    def export(cls, form: str, launches: Sequence[Launch]) -> str:
        return "---\n".join(manifests.launch_yaml(launch, number) for number, launch in enumerate(launches, 1))

    @classmethod
    def known_instances(cls, unreachable: Unreachable) -> list[KubernetesInstance]:
        """The instances on every known cluster. Records of launches that have gone are deleted."""
        found: dict[str, KubernetesInstance] = {}
        for place, tokens in known_clusters.known().items():
            try:
                found |= {instance.lease.token: instance for instance in cls(place).instances()}
            except TxiError as error:
                hint = f"\n  If that cluster is gone for good, delete {known_clusters.folder()}." if tokens else ""
                unreachable(LaunchError(f"{error}{hint}"))
                continue
            for token in set(tokens) - found.keys():
                known_clusters.forget(token)
        return list(found.values())

    @classmethod
    def register_existing(cls, config: ServerConfig, name: str) -> None:
        for instance in cls(Place(None, config.kubernetes.context, config.kubernetes.namespace)).instances():
            if (instance.lease.name, instance.lease.user) == (name, current_user()):
                known_clusters.note(instance.lease.token, instance.cluster.place, instance.lease.expires_at)

    def prepare(self, launch: Launch, reporter: Reporter) -> None:
        reporter.say(f"It runs in {self.cluster}.")
        self.cluster.check_rights()

    def start(self, launch: Launch, lease: Lease, inherit: Sequence[int]) -> KubernetesInstance:
        cluster, labels = self.cluster, manifests.labels_of(lease)
        values = manifests.secret_keys(launch) | (
            hub_access() if any(transfer.repo for transfer in launch.transfers) else {}
        )
        anchor = cluster.create(manifests.anchor_job(launch, lease, allowance_s(lease)))
        instance = KubernetesInstance(cluster, anchor)
        known_clusters.note(lease.token, cluster.place, lease.expires_at)
        if values:
            cluster.create(manifests.owned(manifests.secret(labels, values), anchor))
        cluster.create(manifests.owned(manifests.service(launch, anchor["metadata"]["name"], labels), anchor))
        job = manifests.server_job(launch, labels, is_endpoint=bool(lease.terms))
        instance.job = cluster.create(manifests.owned(job, anchor))
        return instance

    def instances(self, token: str | None = None) -> list[KubernetesInstance]:
        selector = f"{manifests.ROLE}=anchor" + (f",{manifests.TOKEN}={token}" if token else "")
        found = []
        for anchor in self.cluster.find("jobs", labelSelector=selector):
            with suppress(KeyError, msgspec.DecodeError):  # Without a lease, txi did not create it.
                found.append(KubernetesInstance(self.cluster, anchor))
        return found
