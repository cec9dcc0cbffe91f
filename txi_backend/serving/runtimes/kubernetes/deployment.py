"""A launch as a Deployment and a Service to keep. They have none of the labels by which txi finds its own objects."""

import math

from txi_backend.core.secrets import mask
from txi_backend.serving.launch import Launch, secret_args
from txi_backend.serving.runtimes.kubernetes.manifests import Object, documents, server_pod

_PERIOD_S = 5
_UNLISTING_S = 5
"""A pod still gets new requests for a moment after it is told to stop, until its Service has dropped it."""


def deployment(form: str, launch: Launch, name: str) -> str:
    settings, labels = launch.runtime_config, {"app.kubernetes.io/name": name}
    metadata = {"name": name, "labels": labels}
    spec = {
        "replicas": launch.replicas,
        "selector": {"matchLabels": labels},
        "progressDeadlineSeconds": math.ceil(launch.startup_timeout_s) + 600,  # The image is pulled first.
        "template": {"metadata": {"labels": labels}, "spec": _pod(launch, name)},
    }
    if launch.placement.vendor or settings.cache_claim:  # A new pod may need the GPUs or the volume of an old one.
        spec["strategy"] = {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
    port = {"name": "http", "port": launch.publish_port, "targetPort": launch.port}
    objects = [
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec},
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"selector": labels, "ports": [port]}},
    ]
    return documents(objects, settings.namespace)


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
