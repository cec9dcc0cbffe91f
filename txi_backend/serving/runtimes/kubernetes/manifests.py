"""Describes a launch as Kubernetes objects. `txi plan` prints the same objects that a launch creates.

All of them belong to the anchor, a Job that normally has no pod. At the anchor's deadline the cluster deletes it and
everything that it owns. The server's own Job cannot be the owner, because a crash would end it and delete the log.
"""

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from txi_backend.config.server import KubernetesConfig
from txi_backend.core.secrets import mask
from txi_backend.serving.images import image_tag, is_ours
from txi_backend.serving.launch import DOWNLOADS, Launch, Mount, exported_args, secret_args, wrapped
from txi_backend.serving.lease import Lease, default_name
from txi_backend.serving.runtimes.offhost import transfer

Object = dict[str, Any]

TOKEN, ROLE, OWNER = "txi/token", "txi/role", "txi/owner"
"""Labels. OWNER identifies the pods that one txi process started."""
LEASE, SETTINGS, KEPT = "txi/lease", "txi/settings", "txi/kept"
"""Annotations of the anchor."""
SERVER, STAGE, LOAD = "server", "stage", "load"
KEY = "TXI_API_KEY"
_RESOURCES = {"nvidia": "nvidia.com/gpu", "amd": "amd.com/gpu"}
_TTL_S = 8 * 3600


def object_name(name: str, user: str) -> str:
    """The anchor's name. It depends only on the endpoint, so two `txi up` of one name cannot both succeed."""
    stem = re.sub(r"[^a-z0-9]+", "-", name.lower())[:36].strip("-")
    return f"txi-{stem}-{hashlib.sha256(f'{user}/{name}'.encode()).hexdigest()[:6]}"


def labels_of(lease: Lease) -> dict[str, str]:
    return {TOKEN: lease.token, OWNER: hashlib.sha256(msgspec.json.encode(lease.owner)).hexdigest()[:16]}


def secret_name(token: str) -> str:
    return f"txi-{token}"


def owned(manifest: Object, anchor: Object) -> Object:
    owner = {"apiVersion": "batch/v1", "kind": "Job"} | {key: anchor["metadata"][key] for key in ("name", "uid")}
    return manifest | {"metadata": manifest["metadata"] | {"ownerReferences": [owner]}}


def anchor_job(launch: Launch, lease: Lease, seconds: float) -> Object:
    """The anchor. It has a pod only with an idle timeout; that pod exits when the server is idle, ending the Job."""
    name, labels = object_name(lease.name, lease.user), labels_of(lease)
    idle_s = (lease.terms and lease.terms.idle_timeout_s) or 0
    keeper = _client(launch.runtime_config, "idle", ["idle", str(idle_s)], "10m", "64Mi")
    # The cluster gives every pod the address of each Service, which works without DNS too.
    variable = name.upper().replace("-", "_")
    keeper["args"] += [f"$({variable}_SERVICE_HOST)", str(launch.port)]
    keeper["env"] = [_from_secret(KEY, lease.token, optional=True)]
    pod = _pod(launch.runtime_config, [keeper]) | {"enableServiceLinks": True}
    job = _job(name, labels, "anchor", pod, 1)
    job["spec"] |= {"parallelism": 0, "backoffLimit": 1000, "ttlSecondsAfterFinished": 0}
    job["spec"]["activeDeadlineSeconds"] = max(1, math.ceil(seconds))
    settings = launch.runtime_config.model_dump_json(include={"tolerations", "pull_secrets", "client_image"})
    job["metadata"]["annotations"] = {LEASE: msgspec.json.encode(lease).decode(), SETTINGS: settings}
    return job


def secret_keys(launch: Launch) -> dict[str, str]:
    """What the server's container takes from the Secret, since a pod's spec is widely readable."""
    variables = {f"server.{name}": value for name, value in launch.secret_env.items()}
    arguments = {name: launch.args[at] for at, name in secret_args(launch).items()}
    return variables | ({KEY: launch.api_key} if launch.api_key else {}) | arguments


def secret(labels: Mapping[str, str], values: Mapping[str, str]) -> Object:
    metadata = _metadata(secret_name(labels[TOKEN]), labels, SERVER)
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": dict(values)}


def service(launch: Launch, name: str, labels: Mapping[str, str]) -> Object:
    spec = {"selector": {TOKEN: labels[TOKEN], ROLE: SERVER}, "ports": [{"name": "http", "port": launch.port}]}
    return {"apiVersion": "v1", "kind": "Service", "metadata": _metadata(name, labels, SERVER), "spec": spec}


def server_job(launch: Launch, labels: Mapping[str, str], *, is_endpoint: bool = False) -> Object:
    token = labels[TOKEN]
    secrets = [_from_secret(name, token, key=f"server.{name}") for name in launch.secret_env]
    secrets += [_from_secret(name, token) for name in secret_args(launch).values()]
    stage = _client(launch.runtime_config, STAGE, ["stage", literal(transfer.fetch_spec(launch))], "100m", "128Mi")
    stage["env"] = [{"name": "HF_HUB_CACHE", "value": transfer.HUB.target}]
    stage["env"] += [_from_secret(name, token, optional=True) for name in ("HF_TOKEN", "HF_ENDPOINT")]
    stage["volumeMounts"] = [_in_cache(mount) for mount in transfer.VOLUMES]
    pod = server_pod(launch, secrets) | {"initContainers": [stage]}
    if is_endpoint:
        pod["terminationGracePeriodSeconds"] = launch.stop_s
    return _job(f"txi-{token}", labels, SERVER, pod, launch.replicas)


def server_pod(launch: Launch, secrets: Sequence[Object]) -> Object:
    """The spec of the server's pod, given the variables that come from a Secret."""
    settings, placement = launch.runtime_config, launch.placement
    volumes: dict[str, Object] = {"cache": _cache(settings), "shm": {"emptyDir": {"medium": "Memory"}}}
    if launch.shm_size:
        volumes["shm"]["emptyDir"]["sizeLimit"] = _quantity(launch.shm_size)
    mounts = [_mount(mount, launch, volumes) for mount in launch.mounts]
    limits = {_RESOURCES[placement.vendor]: str(placement.count)} if placement.vendor else {}
    # CUDA images ask for every GPU of the node, and get them where NVIDIA's runtime is the default one.
    env = ({} if placement.vendor else {"NVIDIA_VISIBLE_DEVICES": "void"}) | dict(launch.env)
    limits |= {"memory": _quantity(launch.memory_limit)} if launch.memory_limit else {}
    probe = {"httpGet": {"path": launch.health_path, "port": launch.port}, "timeoutSeconds": 30}
    server = _image(str(launch.image)) | {
        "name": SERVER,
        "command": [literal(word) for word in wrapped(launch).program],
        "args": exported_args(launch, literal, "$(%s)"),
        "env": [*({"name": name, "value": literal(value)} for name, value in env.items()), *secrets],
        "ports": [{"name": "http", "containerPort": launch.port}],
        "resources": settings.resources | {"limits": settings.resources.get("limits", {}) | limits},
        "volumeMounts": [*mounts, {"name": "shm", "mountPath": "/dev/shm"}],
        # txi keeps the start-up deadline itself, because it can explain a timeout better than the kubelet.
        "startupProbe": probe | {"periodSeconds": 1, "failureThreshold": 86400},
        # A server that a benchmark overloads must stay behind its Service.
        "readinessProbe": probe | {"periodSeconds": 10, "failureThreshold": 30},
    }
    pod = _pod(settings, [{key: value for key, value in server.items() if value}])
    pod["volumes"] = [{"name": name} | source for name, source in volumes.items()]
    if launch.port < 1024:  # Lets a server bind its port where the cluster does not run it as root.
        pod["securityContext"] = {"sysctls": [{"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}]}
    if settings.runtime_class:
        pod["runtimeClassName"] = settings.runtime_class
    if settings.node_selector:
        pod["nodeSelector"] = dict(settings.node_selector)
    if placement.vendor:  # GPU nodes are usually tainted with the resource's name.
        gpu = {"key": _RESOURCES[placement.vendor], "operator": "Exists", "effect": "NoSchedule"}
        pod["tolerations"] = [*settings.tolerations, gpu]
    return pod


def load_job(settings: KubernetesConfig, name: str, labels: Mapping[str, str], pods: int, workers: int) -> Object:
    container = _client(settings, LOAD, ["load"], f"{250 * workers}m", "256Mi")
    job = _job(name, labels, LOAD, _pod(settings, [container]), pods)
    job["spec"]["ttlSecondsAfterFinished"] = 60  # Its anchor may be an endpoint that lives for days.
    return job


def _job(name: str, labels: Mapping[str, str], role: str, pod: Object, pods: int) -> Object:
    metadata = _metadata(name, labels, role)
    template = {"metadata": {"labels": dict(metadata["labels"])}, "spec": pod}
    spec = {"parallelism": pods, "completions": pods, "backoffLimit": 0, "template": template}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def _metadata(name: str, labels: Mapping[str, str], role: str) -> Object:
    return {"name": name, "labels": {"app.kubernetes.io/managed-by": "txi", **labels, ROLE: role}}


def _pod(settings: KubernetesConfig, containers: Sequence[Object]) -> Object:
    optional = {
        "tolerations": list(settings.tolerations),
        "imagePullSecrets": [{"name": name} for name in settings.pull_secrets],
    }
    return {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # A Service named vllm would set VLLM_PORT.
        **{key: value for key, value in optional.items() if value},
        "containers": list(containers),
    }


def _client(settings: KubernetesConfig, name: str, args: list[str], cpu: str, memory: str) -> Object:
    resources = {"requests": {"cpu": cpu, "memory": memory}}
    image = _image(settings.client_image or image_tag("client"))
    security: Object = {"allowPrivilegeEscalation": False, "seccompProfile": {"type": "RuntimeDefault"}}
    if name != STAGE:  # That one may need root's rights to write to a cache that another user filled.
        security["capabilities"] = {"drop": ["ALL"]}
    command = {"name": name, "command": ["txi", "inside"], "args": args}
    return image | command | {"resources": resources, "securityContext": security}


def _image(image: str) -> Object:
    return {"image": image} | ({"imagePullPolicy": "Never"} if is_ours(image) else {})


def _from_secret(name: str, token: str, *, key: str | None = None, optional: bool = False) -> Object:
    reference = {"name": secret_name(token), "key": key or name} | ({"optional": True} if optional else {})
    return {"name": name, "valueFrom": {"secretKeyRef": reference}}


def _cache(settings: KubernetesConfig) -> Object:
    if settings.cache_claim:
        return {"persistentVolumeClaim": {"claimName": settings.cache_claim}}
    if settings.cache_path:
        return {"hostPath": {"path": settings.cache_path, "type": "DirectoryOrCreate"}}
    return {"emptyDir": {}}


def _in_cache(mount: Mount) -> Object:
    """A mount from the cache. Its root is laid out like HF_HOME, so an existing Hugging Face cache can be used."""
    return {"name": "cache", "mountPath": mount.target, "subPath": "hub" if mount == transfer.HUB else mount.source}


def _mount(mount: Mount, launch: Launch, volumes: dict[str, Object]) -> Object:
    access = {"readOnly": True} if mount.read_only else {}
    if mount.source == DOWNLOADS:
        return {"name": "cache", "mountPath": mount.target}
    if mount in transfer.VOLUMES or mount.source == f"txi-engine-{launch.engine}":
        return _in_cache(mount) | access
    is_path = mount.source.startswith("/")
    source = {"hostPath": {"path": mount.source}} if is_path else {"persistentVolumeClaim": {"claimName": mount.source}}
    # A claim that a pod lists twice never mounts.
    name = next((name for name, known in volumes.items() if known == source), f"volume-{len(volumes)}")
    volumes[name] = source
    return {"name": name, "mountPath": mount.target} | access


def literal(text: str) -> str:
    """Escape text for a pod's spec, where the kubelet expands $(NAME) and reads $$ as $."""
    return text.replace("$", "$$")


def _quantity(size: str) -> str:
    """Convert a Docker size, whose units are binary, to a Kubernetes quantity."""
    number = size.rstrip("kmgb")
    return number + {"k": "Ki", "m": "Mi", "g": "Gi"}.get(size[len(number) :][:1], "")


def launch_yaml(launch: Launch, number: int) -> str:
    """The server's Job and Service as YAML documents. `number` keeps the names of several launches apart."""
    stem = default_name(launch.model.name)[:36].strip("-")
    token = f"{stem}-{hashlib.sha256(f'{number} {launch.engine} {launch.model.name}'.encode()).hexdigest()[:6]}"
    labels = {TOKEN: token}
    job, front = server_job(launch, labels), service(launch, f"txi-{token}", labels)
    job["spec"] |= {"activeDeadlineSeconds": _TTL_S, "ttlSecondsAfterFinished": 600}
    keys = ", ".join([*secret_keys(launch), "HF_TOKEN (only for a gated or private model)"])
    heading = (
        f"# Make the Secret {secret_name(token)} yourself, with the keys: {keys}.\n"
        "# The Job ends after 8 hours; delete the Service and the Secret by hand. When txi makes these objects,\n"
        "# it gives them an owner instead, whose deadline removes them all.\n"
    )
    return heading + mask(documents([job, front], launch.runtime_config.namespace))


def documents(objects: Sequence[Object], namespace: str | None) -> str:
    import yaml

    unshared = msgspec.json.decode(msgspec.json.encode(objects))  # Shared parts would become YAML aliases.
    for each in unshared if namespace else ():
        each["metadata"]["namespace"] = namespace
    return yaml.safe_dump_all(unshared, sort_keys=False, width=1000)
