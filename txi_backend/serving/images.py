"""Builds this project's own images. The context comes from the installed package, so no checkout is needed."""

from __future__ import annotations

import io
import json
import re
import tarfile
from collections import deque
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from txi_backend import __version__
from txi_backend.errors import LaunchError

if TYPE_CHECKING:
    import docker

ImageKind = Literal["server", "client"]

_PACKAGE = Path(__file__).parents[1]
_CA_BUNDLE = "ca-bundle.crt"
_SILENCE_LIMIT_S = 1800
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")
_REMEDIES = (
    ("certificate", "If a proxy signs the traffic, give the build its CA bundle."),
    ("no space left", "Free some space on the engine's disk."),
    ("whl/", "If PyTorch's own index is out of reach, set the build argument TORCH_BACKEND=default."),
    ("name resolution", "The build has no network; try --network host."),
    ("FROM ", "If the base image cannot be pulled, name a local one with Python 3.11 or later."),
)


def image_tag(kind: ImageKind) -> str:
    """The default tag of the built-in server's image, or of the client image, which has only `txi`."""
    return f"{'txi-builtin' if kind == 'server' else 'txi-client'}:{__version__}"


def is_ours(image: str) -> bool:
    """Whether txi builds this image. These names are not published, so a pull could only find someone else's image."""
    return re.split("[:@]", image)[0] in ("txi-builtin", "txi-client")


def build_image(
    client: docker.DockerClient,
    kind: ImageKind,
    *,
    tag: str | None = None,
    base_image: str | None = None,
    build_args: Mapping[str, str] | None = None,
    network: str | None = None,
    ca_bundle: Path | None = None,
    say: Callable[[str], None] = lambda line: None,
) -> str:
    """Build an image, passing each line of the build's output to `say`, and return its tag."""
    from docker.errors import DockerException
    from urllib3.exceptions import HTTPError

    from txi_backend.serving.network_errors import network_cause

    tag = tag or image_tag(kind)
    arguments = {"BASE_IMAGE": base_image} if base_image else {}
    if ca_bundle:
        arguments |= dict.fromkeys(("PIP_CERT", "SSL_CERT_FILE"), f"/src/{_CA_BUNDLE}")
    tail: deque[str] = deque(maxlen=12)
    unfinished = ""  # An event may end in the middle of a line.
    try:
        for event in client.api.build(
            fileobj=build_context(kind, ca_bundle),
            custom_context=True,
            tag=tag,
            buildargs=arguments | dict(build_args or {}),
            network_mode=network,
            rm=True,
            forcerm=True,
            decode=True,
            timeout=_SILENCE_LIMIT_S,
        ):
            whole, _, unfinished = (unfinished + event.get("stream", "\n")).rpartition("\n")
            for line in _lines(whole):
                tail.append(line)
                say(line)
            if "error" in event:
                raise LaunchError(_explain(tag, [*tail, *_lines(event["error"])]))
    except (DockerException, HTTPError, OSError) as error:
        raise LaunchError(f"Could not build {tag}: {network_cause(error) or error}") from error
    return tag


def build_context(kind: ImageKind, ca_bundle: Path | None = None) -> io.BytesIO:
    """A tar archive laid out like a checkout, with the Dockerfile at its top."""
    # A wheel carries the Dockerfiles inside the package; a checkout has them beside it.
    recipes = _PACKAGE / "_docker" if (_PACKAGE / "_docker").is_dir() else _PACKAGE.parent / "docker"
    files = {"Dockerfile": (recipes / f"{kind}.Dockerfile").read_bytes(), "pyproject.toml": _pyproject().encode()}
    for folder, prefix in ((_PACKAGE, "txi_backend"), (recipes, "txi_backend/_docker")):
        for path in sorted(folder.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                files[f"{prefix}/{path.relative_to(folder).as_posix()}"] = path.read_bytes()
    if ca_bundle:
        files[_CA_BUNDLE] = ca_bundle.read_bytes()

    context = io.BytesIO()
    with tarfile.open(fileobj=context, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    context.seek(0)
    return context


def _pyproject() -> str:
    """A project file with the installed requirements. It changes only when they do, so Docker can cache it."""
    distribution = metadata.distribution("txi-backend")
    requirements = distribution.requires or []
    core = [line for line in requirements if "extra ==" not in line]
    extra = re.compile(r"\s*(;|and)\s*extra == .builtin.$")
    builtin = [extra.sub("", line) for line in requirements if extra.search(line)]
    return f"""\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "txi-backend"
dynamic = ["version"]
requires-python = "{distribution.metadata["Requires-Python"]}"
dependencies = {json.dumps(core)}
optional-dependencies.builtin = {json.dumps(builtin)}
scripts.txi = "{distribution.entry_points["txi"].value}"

[tool.hatch.version]
path = "txi_backend/__init__.py"
"""


def _lines(text: str) -> list[str]:
    plain = _URL_CREDENTIALS.sub("***@", re.sub(r"\x1b\[[0-9;]*m", "", text))
    return [line.rstrip() for line in plain.splitlines() if line.strip()]


def _explain(tag: str, tail: list[str]) -> str:
    log = "\n  ".join(tail)
    remedy = next((f"\n{remedy}" for fragment, remedy in _REMEDIES if fragment in log), "")
    return f"Could not build {tag}. The build ended with:\n  {log}{remedy}"
