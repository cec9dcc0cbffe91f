import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from tests.support import wait_for
from txi_backend.config.server import ServerConfig
from txi_backend.core.types import Reporter
from txi_backend.serving.models.sources import fetch_model, inspect_model

SILENT = Reporter()


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "txi cache"


@pytest.fixture
def inspect(cache):
    return lambda model, **settings: inspect_model(ServerConfig(model=model, **settings), cache)


@pytest.fixture
def fetch(cache):
    def run(model, reporter=SILENT, **settings):
        config = ServerConfig(model=model, **settings)
        return fetch_model(config, inspect_model(config, cache), reporter)

    return run


class Hub(ThreadingHTTPServer):
    """Serves the folders under `root` as the Hub's repositories, with its statuses and error codes."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.commit = root, "a" * 40
        self.tasks, self.gated, self.claimed_sizes = {}, set(), {}
        self.tags = {}
        self.sent, self.status_headers = {}, {}
        self.hang_on, self.status, self.ranges = None, None, True
        self.closing = threading.Event()
        self.on_request = lambda request: None

    def handle_error(self, request, address):
        """Clients hang up early on purpose."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.on_request(self)
        if hub.hang_on and hub.hang_on in path:
            hub.closing.wait(120)
        if hub.status:
            return self.reply(hub.status, **hub.status_headers)
        if path == "/api/models":
            query = dict(parse_qsl(urlsplit(self.path).query))
            repos = [f"{each.parent.name}/{each.name}" for each in hub.root.glob(f"{query['author']}/*")]
            found = [{"id": repo, "tags": hub.tags.get(repo, [])} for repo in repos if query["search"] in repo]
            return self.reply(200, json.dumps(found).encode())
        route = re.fullmatch(r"(/api/models)?/([^/]+/[^/]+)(?:/(revision|resolve|tree)/([^/]+)/?(.*))?", path)
        if not route or not (folder := hub.root / route[2]).is_dir():
            return self.reply(401, **{"X-Error-Code": "RepoNotFound"})
        api, repo, kind, revision, file = route.groups()
        if revision not in (None, "main", "v1", hub.commit):
            return self.reply(404, **{"X-Error-Code": "RevisionNotFound"})
        if api:
            sizes = {str(p.relative_to(folder)): p.stat().st_size for p in folder.rglob("*") if p.is_file()}
            if kind == "tree":
                files = [{"type": "file", "path": name, "size": size, "oid": "b" * 40} for name, size in sizes.items()]
                return self.reply(200, json.dumps(files).encode())
            siblings = [{"rfilename": name, "size": size} for name, size in (sizes | hub.claimed_sizes).items()]
            info = {"id": repo, "sha": hub.commit, "pipeline_tag": hub.tasks.get(repo), "siblings": siblings}
            return self.reply(200, json.dumps(info).encode())
        if repo in hub.gated and self.headers["Authorization"] != "Bearer hf_granted":
            return self.reply(401, **{"X-Error-Code": "GatedRepo"})
        data = (folder / file).read_bytes()
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": hub.commit}
        if part := hub.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            data = data[int(part[1]) : int(part[2]) + 1]
        if self.command == "GET":
            hub.sent[file] = hub.sent.get(file, 0) + len(data)
        return self.reply(206 if part else 200, data, **headers)

    do_HEAD = do_GET

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """huggingface_hub reads its environment once, on import, so its constants stand in for the variables."""
    from huggingface_hub import constants

    server = Hub(tmp_path / "hub")
    url = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub cache"),
        "HF_TOKEN_PATH": str(tmp_path / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    # Calls that were given up on get their answer, or they would go on retrying during later tests.
    server.closing.set()
    wait_for(lambda: not any(thread.name == "txi-hub" for thread in threading.enumerate()))
    server.shutdown()
    server.server_close()
