"""Lists the images that txi pins, and asks their registries whether they exist. This needs no container engine."""

import re
from urllib.parse import urlsplit

import requests
from docker.auth import resolve_repository_name
from docker.utils import parse_repository_tag

from txi_backend.serving import router
from txi_backend.serving.engines import ENGINES
from txi_backend.serving.engines.base import Hardware
from txi_backend.serving.facts import Vendor
from txi_backend.serving.images import is_ours

_GPU_ARCHS: dict[Vendor | None, tuple[str, ...]] = {
    None: (),
    "nvidia": ("7.0", "7.5", "8.0", "8.6", "8.9", "9.0", "10.0", "12.0", "12.1"),
    "amd": ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"),
}
_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json"
)


def pinned_images() -> list[str]:
    """Every published image that a launch could choose, on any hardware."""
    machines = [
        Hardware(arch, vendor, gpu_archs)
        for arch in ("amd64", "arm64")
        for vendor, known in _GPU_ARCHS.items()
        for gpu_archs in (frozenset(), *(frozenset([each]) for each in known))
    ]
    images = (engine.image(hardware) for engine in ENGINES.values() for hardware in machines)
    return [image for image in dict.fromkeys((*images, router.IMAGE)) if image and not is_ours(image)]


def manifest_url(image: str) -> str:
    name, tag = parse_repository_tag(image)
    registry, repository = resolve_repository_name(name)  # type: ignore[no-untyped-call, unused-ignore]
    if registry == "docker.io":
        registry, repository = "registry-1.docker.io", repository if "/" in repository else f"library/{repository}"
    scheme = "http" if urlsplit(f"//{registry}").hostname in ("localhost", "127.0.0.1") else "https"  # As Docker does.
    return f"{scheme}://{registry}/v2/{repository}/manifests/{tag or 'latest'}"


def manifest_status(image: str, timeout_s: float) -> int:
    """The registry's HTTP status for the image, for an anonymous user. A HEAD request does not count as a pull."""
    url, headers = manifest_url(image), {"Accept": _MANIFEST_TYPES}
    reply = requests.head(url, headers=headers, timeout=timeout_s, allow_redirects=True)
    challenge = dict(re.findall(r'(\w+)="([^"]*)"', reply.headers.get("WWW-Authenticate", "")))
    realm = challenge.pop("realm", "")
    if reply.status_code == 401 and realm.startswith("http"):  # Even a public image needs a token.
        if not (granted := requests.get(realm, params=challenge, timeout=timeout_s)).ok:
            return granted.status_code
        headers["Authorization"] = f"Bearer {granted.json().get('token') or granted.json().get('access_token')}"
        reply = requests.head(url, headers=headers, timeout=timeout_s, allow_redirects=True)
    return reply.status_code
