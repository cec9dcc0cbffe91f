"""A launch as a batch script that runs without txi, for `txi plan` and `txi export`."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace

from txi_backend.config.slurm import clock_seconds, flag_of
from txi_backend.core.secrets import mask, mask_args
from txi_backend.serving.devices.cores import THREAD_COUNTS
from txi_backend.serving.devices.discovery import VISIBILITY_VARIABLES
from txi_backend.serving.launch import SCRATCH_VARIABLE, Launch, Mount, by_flag, exported_args, health_script, wrapped
from txi_backend.serving.runtimes import apptainer
from txi_backend.serving.runtimes.slurm import node, scheduler

_MASKS = [name for name in VISIBILITY_VARIABLES if name.startswith(("CUDA", "HIP", "ROCR"))]
_SCRATCH, _CACHE = "\0scratch\0", "\0cache\0"
"""Places in a word that the script fills with a variable. No setting can hold a NUL, so none can pose as one."""
_GPU_SHARE = """take_share() {
  local name ids found=""
  for name in MASKS; do
    [ -n "${!name-}" ] || continue
    IFS=, read -ra ids <<<"${!name}"
    export "$name=$(IFS=,; echo "${ids[*]:$1*each:each}")" && found=yes
  done
  [ -n "$found" ] || export CUDA_VISIBLE_DEVICES="$(seq -s, $(($1 * each)) $(($1 * each + each - 1)))"
}
"""
_CPU_SHARE = f"""ranges=$(taskset -cp $$ | sed 's/.*: //' | tr , '\\n')
cpus=($(echo "$ranges" | while IFS=- read -r a b; do seq "$a" "${{b:-$a}}"; done))
take_share() {{
  local each=$((${{#cpus[@]}} / replicas)) pid=$BASHPID
  ((each == 0)) || taskset -cp "$(IFS=,; echo "${{cpus[*]:$1*each:each}}")" "$pid" >/dev/null
  export {" ".join(f"{name}=$((each ? each : 1))" for name in THREAD_COUNTS)}
}}
"""


def server_script(launch: Launch, name: str, expected_s: float | None) -> str:
    options = scheduler.sbatch_options(launch.runtime_config, launch.gpu_count, expected_s, servers=launch.replicas)
    options += _early_signal(launch, options)
    lines = ["#!/bin/bash", *map(_directive, (f"--job-name={name}", *options))]
    lines += ["set -euo pipefail", "umask 077", ""]
    lines += _requirements(launch)
    lines += [
        'scratch=$(mktemp -d "${SLURM_TMPDIR:-${TMPDIR:-/tmp}}/txi-XXXXXXXX") cache=$scratch/cache',
        'mkdir "$scratch/home" "$cache"',
        "trap 'rm -rf \"$scratch\"' EXIT",
        *_overlay(launch),
        *([node.ONE_AMD_MASK] if launch.placement.vendor == "amd" else []),
    ]
    local, port = launch.publish_host == "127.0.0.1", (launch.front or launch).port
    lines += [
        "",
        *_key(launch),
        f'echo "The server will be at http://{"127.0.0.1" if local else "$(hostname)"}:{port}"',
        'echo "To let its open requests finish, stop it with: scancel --batch --signal=TERM $SLURM_JOB_ID"',
        "",
    ]
    if launch.front:
        return "\n".join([*lines, *_replicas(launch, launch.front), *_until_all_stopped(launch), ""])
    *variables, command = _start(launch)
    return "\n".join([*lines, *variables, "", f"{command} &", *_until_stopped(launch), ""])


def _start(launch: Launch, passed: Sequence[str] = ()) -> list[str]:
    """The lines that set the server's variables, and then its command."""
    variables, names = _variables(launch, passed)
    return [*variables, " \\\n  ".join(_command(wrapped(launch), names))]


def _replicas(launch: Launch, front: Launch) -> list[str]:
    """Lines that start the router and each replica in a subshell, and list them in `parts`, with the router first."""
    share = _GPU_SHARE.replace("MASKS", " ".join(_MASKS)) if launch.placement.vendor else _CPU_SHARE
    lines = [f"replicas={launch.replicas} each={launch.placement.count} parts=()", share]
    for number, part in enumerate((front, *launch.members)):
        *variables, command = _start(part, THREAD_COUNTS if number and not part.placement.vendor else ())
        own = [f'scratch=$scratch/{number} && mkdir -p "$scratch/home"', *[f"take_share {number - 1}"] * bool(number)]
        lines += [f"# {f'Replica {number}' if number else 'The router'}", "(", *own, *variables, f"exec {command}"]
        lines += [") &", 'parts+=("$!")', ""]
    return lines


def _until_all_stopped(launch: Launch) -> list[str]:
    """Lines that end the job if a replica fails to start, and otherwise when the router or all replicas have ended.

    `running N PID...` says whether N of them run. The loops have no `$(...)`, since Bash 5.2 exits with a syntax error,
    and runs no trap, if a signal arrives during one.
    """
    first = '"$(cat "$scratch/$1/pid")"' if launch.image and node.uses_pyxis(launch) else '"${parts[$1]}"'
    healthy = " && \\\n  ".join(map(health_script, launch.members))
    return [
        'running() { local p n=0; for p in "${@:2}"; do kill -0 "$p" 2>/dev/null && ((++n)); done; ((n >= $1)); }',
        f'signal() {{ kill -TERM {first} 2>/dev/null || kill -TERM "${{parts[$1]}}" 2>/dev/null || true; }}',
        f'await() {{ while ((SECONDS < {launch.stop_s})) && running 1 "$@"; do sleep 0.2; done; }}',
        "stop() {",
        "  trap '' TERM",
        "  SECONDS=0",
        '  signal 0 && await "${parts[0]}"',
        '  for part in $(seq "$replicas"); do signal "$part"; done',
        '  await "${parts[@]}"',
        '  exit "$1"',
        "}",
        "trap 'stop 0' TERM",
        f"until {{ {healthy}; }} 2>/dev/null; do",
        '  running "${#parts[@]}" "${parts[@]}" ||',
        '    { echo "A replica or the router failed to start." >&2; stop 1; }',
        "  sleep 1",
        "done",
        'echo "All $replicas replicas are ready."',
        'while running 1 "${parts[0]}" && running 1 "${parts[@]:1}"; do sleep 1; done',
        "stop 1",
    ]


def _early_signal(launch: Launch, options: list[str]) -> list[str]:
    """At its time limit Slurm signals every process at once, so the script asks to be told in time to drain.

    The signal may come a minute early, so a job that is too short for that gets none.
    """
    given = {flag_of(option): option.partition("=")[2] for option in options}
    is_short = (clock_seconds(given.get("--time", "")) or float("inf")) < 2 * (launch.stop_s + 60)
    return [] if is_short or "--signal" in given else [f"--signal=B:TERM@{launch.stop_s}"]


def _until_stopped(launch: Launch) -> list[str]:
    """Lines that wait for the server, and pass SIGTERM on to its first process alone."""
    first = '"$(cat "$scratch/pid")"' if launch.image and node.uses_pyxis(launch) else '"$server"'
    return [
        "server=$!",
        "stop() {",
        "  trap '' TERM",
        f'  kill -TERM {first} || kill -TERM "$server"',
        "  SECONDS=0",
        f'  while ((SECONDS < {launch.stop_s})) && kill -0 "$server" 2>/dev/null; do sleep 0.2; done',
        "  exit 0",
        "}",
        "trap stop TERM",
        'wait "$server"',
    ]


def _directive(option: str) -> str:
    """An option as an #SBATCH line. sbatch has its own quoting, in which a backslash escapes even within quotes."""
    if (shown := mask_args([option])[0]) != option:
        return f"# This option holds a secret, so give it to sbatch yourself: {shown}"
    quoted = option if option == shlex.quote(option) else '"' + re.sub(r'(["\\])', r"\\\1", option) + '"'
    return f"#SBATCH {quoted}"


def _word(text: str) -> str:
    parts = text.split("\0")
    return "".join(f'"${part}"' if n % 2 else shlex.quote(part) for n, part in enumerate(parts) if part) or "''"


def _requirements(launch: Launch) -> list[str]:
    """Lines that end the job at once if the model or the image is missing, and say how to fetch it."""
    needed = {}
    for model in launch.model.parts:
        largest = max(model.sizes, key=model.sizes.__getitem__, default="")
        what = "The model" if model is launch.model else model.name
        path = model.path if model.weights == "gguf" else model.path / largest
        needed[str(path)] = f"{what} is missing. `txi check --runtime slurm` with this config fetches it."
    for part in filter(None, (launch, launch.front)) if launch.image else ():
        needed[str(node.image_file(part))] = "The image is missing. `txi check --runtime slurm` converts it."
    return [f"[ -e {_word(path)} ] || {{ echo {_word(advice)} >&2; exit 1; }}" for path, advice in needed.items()]


def _overlay(launch: Launch) -> list[str]:
    if not (overlay := launch.overlay):
        return []
    paths = {name: overlay.folder / name for name in (*overlay.links, *overlay.files)}
    lines = [f"mkdir -p {_word(str(folder))}" for folder in dict.fromkeys(path.parent for path in paths.values())]
    lines += [f"ln -sf {_word(target)} {_word(str(paths[name]))}" for name, target in overlay.links.items()]
    return lines + [f"printf %s {_word(text)} > {_word(str(paths[name]))}" for name, text in overlay.files.items()]


def _key(launch: Launch) -> list[str]:
    lines = [
        'if [ -z "${API_KEY-}" ]; then',
        "  API_KEY=txi-$(od -An -N20 -tx1 /dev/urandom | tr -d ' \\n')",
        '  printf %s "$API_KEY" > "txi-$SLURM_JOB_ID.key"',
        '  echo "Its API key is in $PWD/txi-$SLURM_JOB_ID.key"',
        "fi",
    ]
    return lines if launch.api_key else []


def _variables(launch: Launch, own: Sequence[str]) -> tuple[list[str], list[str]]:
    """The lines that set the server's variables, and their names. Secrets come from the job's environment."""
    prefix = f"{apptainer.program_name().upper()}ENV_" if launch.image and not node.uses_pyxis(launch) else ""
    # Slurm's own masks say which GPUs the job has.
    passed = [*launch.optional_env, *(_MASKS if launch.placement.vendor else ())]
    passed += [name for name in own if name not in launch.env]
    values = {name: _word(_on_node(launch, mask(value))) for name, value in launch.env.items() if name not in passed}
    values["PYTHONUNBUFFERED"] = "1"
    lines = [f"unset {' '.join(prefix[:-4] + name for name in ('_BIND', '_BINDPATH', '_MOUNT'))}"] if prefix else []
    for name, value in launch.secret_env.items():
        values[name] = '"$API_KEY"' if value == launch.api_key else f'"${{{name}:?set it before you submit}}"'
    lines += [f'[ -z "${{{name}+set}}" ] || export {prefix}{name}="${name}"' for name in passed]
    if not launch.image:
        values[SCRATCH_VARIABLE] = '"$scratch"'
        values |= {name: f'"$cache"/{name.lower()}' for name in node.COMPILE_CACHES}
    return lines + [f"export {prefix}{name}={value}" for name, value in values.items()], [*values, *passed]


def _command(launch: Launch, variables: list[str]) -> list[str]:
    """The server's command, one flag per line."""
    if not launch.image:
        front = list(launch.program)
    elif node.uses_pyxis(launch):
        # At SIGTERM srun would kill the server, so the server leaves its process id where the script finds it.
        program = ("sh", "-c", 'echo $$ > /txi-job/pid && exec "$@"', "sh", *launch.program)
        mounts = (*launch.mounts, Mount(_SCRATCH, "/txi-job", read_only=False))
        front = node.pyxis_command(replace(launch, program=program, mounts=mounts), variables)
    else:
        front = apptainer.container_command(launch, _SCRATCH)
    args = exported_args(launch, str, "\0{%s:?set it before you submit}\0")
    start = front.index(image) if (image := str(launch.image and node.image_file(launch))) in front else len(front)
    lines = [*by_flag(front[:start]), *by_flag(front[start:]), *by_flag(args)]
    return [" ".join(_word(_on_node(launch, word)) for word in line) for line in lines]


def _on_node(launch: Launch, word: str) -> str:
    """The word with the engine's cache moved from the shared disk to the node's."""
    return word.replace(str(launch.folders[0]), _CACHE)
