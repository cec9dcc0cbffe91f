"""Pulls from a real registry on loopback, and `txi doctor --images` against one."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests

from tests.serving.engines.cases import GGUF, host, planned
from tests.support import need, wait_for
from txi_backend import LaunchError
from txi_backend.core.types import Reporter
from txi_backend.serving import doctor, registries, router
from txi_backend.serving.runtimes.docker import runtime
from txi_backend.serving.runtimes.docker.runtime import ensure_image
from txi_backend.serving.runtimes.process import free_port

docker, no_podman = pytest.mark.docker, pytest.mark.no_podman


@contextmanager
def registry(folder, more=""):
    need(shutil.which("docker-registry"), "docker-registry is not installed")
    address, log = f"127.0.0.1:{free_port()}", folder / "log"
    storage = f"storage: {{filesystem: {{rootdirectory: {folder}/store}}}}"
    (folder / "registry.yml").write_text(f"version: 0.1\n{storage}\nhttp: {{addr: '{address}'}}\n{more}")
    with log.open("w") as output:
        process = subprocess.Popen(["docker-registry", "serve", folder / "registry.yml"], stdout=output, stderr=output)
    try:
        wait_for(lambda: "listening" in log.read_text())
        yield address
    finally:
        process.kill()
        process.wait()


@contextmanager
def web_server(answer):
    """Serves each GET and HEAD with `answer(handler)`."""

    class Handler(BaseHTTPRequestHandler):
        do_GET = do_HEAD = answer

        def handle(self):
            if self.rfile.peek(1).startswith(b"\x16"):  # Docker tries TLS first, and gives it up only on an HTTP reply.
                self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
            else:
                super().handle()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def pushed(docker_client, tmp_path):
    """The name of an image that only the registry has."""
    (tmp_path / "noise").write_bytes(os.urandom(4 << 20))
    with tarfile.open(tmp_path / "layer.tar", "w") as layer:
        layer.add(tmp_path / "noise", "noise")
    with registry(tmp_path) as address:
        name = f"{address}/noise:1"
        try:
            docker_client.api.import_image_from_file(str(tmp_path / "layer.tar"), f"{address}/noise", "1")
            assert "digest" in docker_client.images.push(name)
            docker_client.images.remove(name)
            yield name
        finally:
            for image in docker_client.images.list(name):
                image.remove(force=True)


@docker
@no_podman
def test_a_pull_shows_progress_and_happens_once(docker_client, pushed):
    said, drawn = [], []
    reporter = Reporter(said.append, lambda label, done, total: drawn.append((done, total)))
    for _ in range(2):
        ensure_image(docker_client, pushed, reporter)
    assert said == [f"Pulling {pushed}"] and docker_client.images.list(pushed)
    # The containerd image store reports no size for a layer that arrives between two of its progress reports.
    if drawn or "containerd" not in str(docker_client.info()["DriverStatus"]):
        assert drawn[-1][0] == drawn[-1][1] > 4 << 20


@docker
@no_podman
def test_a_layer_that_fails_inside_the_stream_is_an_error(docker_client, pushed, tmp_path):
    layer = max((tmp_path / "store").rglob("data"), key=lambda path: path.stat().st_size)
    layer.write_bytes(layer.read_bytes()[::-1])
    with pytest.raises(LaunchError, match=f"could not pull {pushed}: .*(verification failed|unexpected commit digest)"):
        ensure_image(docker_client, pushed, Reporter())


@docker
@no_podman
def test_a_missing_tag_is_told_from_a_network_fault(docker_client, pushed):
    with pytest.raises(LaunchError, match=r"(?s)could not pull \S+:2: .*registry has no image with that name and tag"):
        ensure_image(docker_client, pushed.removesuffix("1") + "2", Reporter())


@docker
@no_podman
def test_a_layer_that_stops_arriving_ends_the_pull(docker_client, pushed, monkeypatch):
    monkeypatch.setattr(runtime, "SILENCE_S", 3)
    over, drawn = threading.Event(), []

    def stall_halfway(handler):
        url = f"http://{pushed.partition('/')[0]}{handler.path}"
        reply = requests.request(
            handler.command, url, headers={"Accept": ", ".join(handler.headers.get_all("Accept", ""))}
        )
        handler.send_response(reply.status_code)
        for name in ("Content-Type", "Content-Length", "Docker-Content-Digest"):
            handler.send_header(name, reply.headers.get(name, ""))
        handler.end_headers()
        handler.wfile.write(reply.content[: 2 << 20])
        if len(reply.content) > 2 << 20:
            over.wait(60)

    with web_server(stall_halfway) as address:
        try:
            with pytest.raises(LaunchError, match="nothing arrived for 3 s"):
                ensure_image(docker_client, f"{address}/noise:1", Reporter(progress=lambda *args: drawn.append(args)))
        finally:
            over.set()
    assert drawn[-1][1] < drawn[-1][2]


def push_empty_image(address, name, tag):
    config, access = b"{}", {"Authorization": "Bearer any"}
    digest = f"sha256:{hashlib.sha256(config).hexdigest()}"
    upload = requests.post(f"http://{address}/v2/{name}/blobs/uploads/", headers=access).headers["Location"]
    requests.put(upload, config, params={"digest": digest}, headers=access).raise_for_status()
    kind = "application/vnd.oci.image.manifest.v1+json"
    described = {"mediaType": "application/vnd.oci.image.config.v1+json", "digest": digest, "size": len(config)}
    manifest = {"schemaVersion": 2, "mediaType": kind, "config": described, "layers": []}
    url = f"http://{address}/v2/{name}/manifests/{tag}"
    requests.put(url, json.dumps(manifest), headers=access | {"Content-Type": kind}).raise_for_status()


def test_doctor_tells_a_present_tag_from_a_missing_one_and_from_no_answer(tmp_path, monkeypatch):
    asked = []

    def grant_token(handler):
        asked.append(handler.path)
        handler.send_response(200)
        handler.end_headers()
        handler.wfile.write(b'{"token": "anonymous"}')

    with (
        web_server(grant_token) as tokens,
        registry(tmp_path, f"auth: {{silly: {{realm: 'http://{tokens}/token', service: test}}}}") as address,
        socket.create_server(("127.0.0.1", 0)) as silent,
    ):
        push_empty_image(address, "team/engine", "v1")
        others = [f"127.0.0.1:{port}/engine:v1" for port in (free_port(), silent.getsockname()[1])]
        images = [f"{address}/team/engine:v1", f"{address}/team/engine:v2", *others]
        monkeypatch.setattr(registries, "pinned_images", lambda: images)
        monkeypatch.setattr(doctor, "REGISTRY_TIMEOUT_S", 2)
        present, missing, refused, late = doctor.examine_images()
    assert [each.status for each in (present, missing, refused, late)] == ["ok", "fail", "fail", "fail"]
    assert missing.detail == f"{images[1]} is not in its registry"
    assert "could not be checked: Connection refused" in refused.detail and "could not be checked" in late.detail
    assert "scope=repository%3Ateam%2Fengine%3Apull" in asked[0]


def test_the_pinned_images_cover_each_kind_of_hardware():
    pinned = registries.pinned_images()
    for on in (host(), host("8.6"), host("gfx942"), host("9.0", arch="arm64")):
        assert planned(on, engine="vllm").image in pinned
    assert planned(of=GGUF).image in pinned and router.IMAGE in pinned
    assert not any(image.startswith("txi-") for image in pinned)


@pytest.mark.parametrize(
    ("image", "url"),
    [
        ("team/engine:v1", "https://registry-1.docker.io/v2/team/engine/manifests/v1"),
        ("engine", "https://registry-1.docker.io/v2/library/engine/manifests/latest"),
        ("images.example:444/a/b/c:v1", "https://images.example:444/v2/a/b/c/manifests/v1"),
    ],
)
def test_an_images_name_gives_its_registry(image, url):
    assert registries.manifest_url(image) == url
