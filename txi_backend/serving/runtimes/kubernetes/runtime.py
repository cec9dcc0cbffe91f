"""Creates a launch's objects in one namespace, and finds them again. The anchor's annotations are the only state."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import msgspec

from txi_backend.config.server import KubernetesConfig
from txi_backend.config.values import Reporter
from txi_backend.errors import LaunchError, TxiError
from txi_backend.serving.afar.cargo import hub_access
from txi_backend.serving.afar.server import allowance_s
from txi_backend.serving.launch import Launch
from txi_backend.serving.lease import Lease, current_user
from txi_backend.serving.runtimes.kubernetes import manifests, places
from txi_backend.serving.runtimes.kubernetes.cluster import Cluster
from txi_backend.serving.runtimes.kubernetes.workload import Workload


class KubernetesRuntime:
    def __init__(self, place: places.Place) -> None:
        self.cluster = Cluster(place)

    @property
    def name(self) -> str:
        """With the place, so that a watchdog opens the same one."""
        return f"kubernetes {msgspec.json.encode(self.cluster.place).decode()}"

    def prepare(self, launch: Launch, reporter: Reporter) -> None:
        reporter.say(f"It runs in {self.cluster}.")
        self.cluster.check_rights()

    def start(self, launch: Launch, lease: Lease, inherit: Sequence[int]) -> Workload:
        cluster, labels = self.cluster, manifests.labels_of(lease)
        values = manifests.secret_keys(launch) | (hub_access() if any(cargo.repo for cargo in launch.cargo) else {})
        anchor = cluster.create(manifests.anchor_job(launch, lease, allowance_s(lease)))
        workload = Workload(cluster, anchor)
        places.note(lease.token, cluster.place, lease.expires_at)
        if values:
            cluster.create(manifests.owned(manifests.secret(labels, values), anchor))
        cluster.create(manifests.owned(manifests.service(launch, anchor["metadata"]["name"], labels), anchor))
        workload.job = cluster.create(manifests.owned(manifests.server_job(launch, labels), anchor))
        return workload

    def servers(self, token: str | None = None) -> list[Workload]:
        selector = f"{manifests.ROLE}=anchor" + (f",{manifests.TOKEN}={token}" if token else "")
        found = []
        for anchor in self.cluster.find("jobs", labelSelector=selector):
            with suppress(KeyError, msgspec.DecodeError):  # Without a lease, txi did not make it.
                found.append(Workload(self.cluster, anchor))
        return found


def recall(settings: KubernetesConfig, name: str) -> None:
    """Take note of this user's endpoint of that name, which another machine may have started."""
    for server in KubernetesRuntime(places.Place(None, settings.context, settings.namespace)).servers():
        if (server.lease.name, server.lease.user) == (name, current_user()):
            places.note(server.lease.token, server.cluster.place, server.lease.expires_at)


def servers_in(known: Mapping[places.Place, list[str]], unreachable: Callable[[LaunchError], None]) -> list[Workload]:
    """Those of all these places. A launch that has gone is forgotten, and with the last one, its cluster."""
    found: dict[str, Workload] = {}
    for place, tokens in known.items():
        try:
            found |= {server.lease.token: server for server in KubernetesRuntime(place).servers()}
        except TxiError as error:
            hint = f"\n  If that cluster is gone for good, delete {places.folder()}." if tokens else ""
            unreachable(LaunchError(f"{error}{hint}"))
            continue
        for token in set(tokens) - found.keys():
            places.forget(token)
    return list(found.values())
