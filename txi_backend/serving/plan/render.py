"""A launch as JSON or text, for `txi plan`. Secrets are masked."""

import shlex
from dataclasses import asdict
from typing import Any

from txi_backend.core.secrets import MASK, mask
from txi_backend.serving.devices.selection import gpu_json
from txi_backend.serving.launch import Launch, by_flag, masked_args, masked_env

_OWN = ("args", "env", "devices", "gpu_ids", "cpus", "port")
"""The keys that differ between replicas. At the top level they are the first one's."""


def plan_json(launch: Launch) -> dict[str, Any]:
    placement, args = launch.placement, masked_args(launch)
    spelled_out = [name for name in placement.request_ids if name != "all"]
    return {
        "engine": launch.engine,
        "runtime": launch.runtime,
        "model": mask(launch.model.name),
        "revision": launch.model.revision,
        "task": launch.model.task,
        "image": launch.image and mask(launch.image),
        "wrapper": list(launch.wrapper),
        "program": list(launch.program),
        "args": args,
        "env": masked_env(launch) | dict.fromkeys(launch.secret_env, MASK),
        "unset_env": list(launch.unset_env),
        "mounts": [asdict(mount) for mount in launch.mounts],
        "overlay": launch.overlay and str(launch.overlay.folder),
        "devices": [device.partition(":")[0] for device in placement.devices],
        "gpu_ids": [gpu.number for gpu in placement.gpus] or spelled_out,
        "gpus": [gpu_json(gpu) for gpu in placement.gpus],
        "groups": list(placement.groups),
        "replicas": launch.replicas,
        "routing": launch.routing,
        "router": launch.front
        and {"image": launch.front.image and mask(launch.front.image), "port": launch.front.port},
        "members": [{key: facts[key] for key in _OWN} for facts in map(plan_json, launch.members)],
        "cpus": list(placement.cpus),
        "port": launch.port,
        "publish": {"host": launch.publish_host, "port": launch.publish_port},
        "shm_size": launch.shm_size,
        "memory_limit": launch.memory_limit,
        "assumed_hardware": any(gpu.assumed for gpu in placement.gpus),
        "tokens_per_s_bound": launch.tokens_per_s_bound,
        "notes": [mask(note) for note in launch.notes],
        "warnings": [{"code": notice.code, "message": mask(notice.message)} for notice in launch.warnings],
    }


def plan_text(launch: Launch) -> str:
    facts = plan_json(launch)
    revision = f" at {launch.model.revision[:12]}" if launch.model.revision else ""
    rows = {
        "model": [f"{facts['model']}{revision} ({facts['task']})"],
        "engine": [launch.engine],
        "runtime": [launch.runtime],
        "image": [facts["image"]] if launch.image else [],
        "replicas": [f"{launch.replicas}; the command, variables and devices are the first one's"]
        * (len(launch.members) > 1),
        "router": [mask(launch.front.image or launch.front.engine)] if launch.front else [],
        "command": [shlex.join(words) for words in by_flag([*launch.program, *facts["args"]])],
        "env": [f"{name}={value}" for name, value in facts["env"].items()],
        "unset": facts["unset_env"],
        "mounts": [f"{m.source} -> {m.target} ({'read-only' if m.read_only else 'writable'})" for m in launch.mounts],
        "devices": list(launch.placement.devices),
        "address": [
            f"{launch.publish_host}, on {f'port {launch.publish_port}' if launch.publish_port else 'a free port'}"
        ],
        "notes": facts["notes"],
        "warnings": [warning["message"] for warning in facts["warnings"]],
    }
    return "\n".join(f"{'' if n else label:<10}{line}" for label, lines in rows.items() for n, line in enumerate(lines))
