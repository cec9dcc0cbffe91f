"""A launch as a Deployment and a Service to keep, and its router if it has one.

They have none of the labels by which txi finds its own objects.
"""

import math
from dataclasses import replace

from txi_backend.core.secrets import mask
from txi_backend.serving import router
from txi_backend.serving.launch import Launch, secret_args
from txi_backend.serving.runtimes.kubernetes.manifests import Object, documents, server_pod

_PERIOD_S = 5
_NOT_THE_ROUTERS: Object = {"resources": {}, "runtime_class": None, "cache_claim": None, "cache_path": None}
_UNLISTING_S = 5
"""A pod still gets new requests for a moment after it is told to stop, until its Service has dropped it."""


def deployment(form: str, launch: Launch, name: str) -> str:
    settings = launch.runtime_config
    servers = _deployment(name, launch.replicas, _pod(launch, name))
    servers["spec"]["progressDeadlineSeconds"] = math.ceil(launch.startup_timeout_s) + 600  # The image is pulled first.
    if launch.placement.vendor or settings.cache_claim:  # A new pod may need the GPUs or the volume of an old one.
        servers["spec"]["strategy"] = {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
    if not launch.front:
        return documents([servers, _service(name, name, launch.publish_port, launch.port)], settings.namespace)
    front, pods = (f"{name[:54].rstrip('-')}-{role}" for role in ("router", "replicas"))
    listing = _service(pods, name, launch.port, launch.port)
    listing["spec"]["clusterIP"] = "None"  # Its name then stands for the address of every pod that is ready.
    public = _service(name, front, launch.publish_port, launch.front.port)
    return documents([servers, public, _deployment(front, 1, _router_pod(launch, pods)), listing], settings.namespace)


def _labels(name: str) -> Object:
    return {"app.kubernetes.io/name": name}


def _deployment(name: str, replicas: int, pod: Object) -> Object:
    template = {"metadata": {"labels": _labels(name)}, "spec": pod}
    spec = {"replicas": replicas, "selector": {"matchLabels": _labels(name)}, "template": template}
    metadata = {"name": name, "labels": _labels(name)}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}


def _service(name: str, of: str, port: int | None, target: int) -> Object:
    spec = {"selector": _labels(of), "ports": [{"name": "http", "port": port, "targetPort": target}]}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name, "labels": _labels(name)}, "spec": spec}


def _router_pod(launch: Launch, pods: str) -> Object:
    """There is one, since it alone remembers where each conversation is. It has room for the replicas to be scaled."""
    address = f'"{pods}.${{POD_NAMESPACE}}.svc.cluster.local:{launch.port}"'
    front = router.front_with(launch, router.Pool([address], uses_dns=True, slots=max(4 * launch.replicas, 32)))
    settings = launch.runtime_config.model_copy(update=_NOT_THE_ROUTERS)
    pod = _pod(replace(front, runtime_config=settings, health_path=router.STATUS_PATH), pods)
    [container] = pod["containers"]
    container["env"].append({"name": "POD_NAMESPACE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}})
    container["livenessProbe"]["httpGet"]["path"] = router.STATUS_PATH
    return pod


def _pod(launch: Launch, name: str) -> Object:
    """The pod of `txi up`, changed to restart, to finish its requests when it is stopped, and to watch itself."""
    hidden = secret_args(launch)
    optional = dict.fromkeys((*launch.secret_env, *hidden.values()), False) | dict.fromkeys(launch.optional_env, True)
    secrets = [
        {"name": key, "valueFrom": {"secretKeyRef": {"name": name, "key": key, "optional": may_lack}}}
        for key, may_lack in optional.items()
    ]
    pod: Object = server_pod(launch, secrets) | {
        "restartPolicy": "Always",
        "terminationGracePeriodSeconds": _UNLISTING_S + launch.stop_s,
    }
    [server] = pod["containers"]
    server["image"] = mask(server["image"])
    probe = server["startupProbe"] | {"periodSeconds": _PERIOD_S}
    server["startupProbe"] = probe | {"failureThreshold": math.ceil(launch.startup_timeout_s / _PERIOD_S)}
    server["readinessProbe"] = probe | {"failureThreshold": 3}
    # Every engine has /health. SGLang's /ready would miss a hung scheduler, and fails during a deliberate pause.
    alive = {"httpGet": probe["httpGet"] | {"path": "/health"}, "periodSeconds": 30, "failureThreshold": 10}
    server["livenessProbe"] = probe | alive
    server["lifecycle"] = {"preStop": {"exec": {"command": ["sleep", str(_UNLISTING_S)]}}}
    return pod
