"""The manifests of `txi plan --format kubernetes`. They need no cluster and hold no secret."""

import hashlib
from collections.abc import Sequence

import yaml

from txi_backend.config.secrets import mask, remember
from txi_backend.serving.launch import Launch
from txi_backend.serving.lease import default_name
from txi_backend.serving.runtimes.kubernetes import manifests

_TTL_S = 8 * 3600


def manifests_yaml(launches: Sequence[Launch]) -> str:
    return "---\n".join(_documents(launch, number) for number, launch in enumerate(launches, 1))


def _documents(launch: Launch, number: int) -> str:
    remember(launch.api_key, *launch.secret_env.values())
    stem = default_name(launch.model.name)[:36].strip("-")
    token = f"{stem}-{hashlib.sha256(f'{number} {launch.engine} {launch.model.name}'.encode()).hexdigest()[:6]}"
    labels = {manifests.TOKEN: token}
    job, service = manifests.server_job(launch, labels), manifests.service(launch, f"txi-{token}", labels)
    job["spec"] |= {"activeDeadlineSeconds": _TTL_S, "ttlSecondsAfterFinished": 600}
    if namespace := launch.cluster.namespace:
        job["metadata"]["namespace"] = service["metadata"]["namespace"] = namespace
    keys = ", ".join([*manifests.secret_keys(launch), "HF_TOKEN (only for a gated or private model)"])
    heading = (
        f"# Make the Secret {manifests.secret_name(token)} yourself, with the keys: {keys}.\n"
        "# The Job ends after 8 hours; delete the Service and the Secret by hand. When txi makes these objects,\n"
        "# it gives them an owner instead, whose deadline removes them all.\n"
    )
    return heading + mask(yaml.dump_all([job, service], Dumper=_Plain, sort_keys=False, width=1000))


class _Plain(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True
