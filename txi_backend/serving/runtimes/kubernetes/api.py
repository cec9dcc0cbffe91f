"""One namespace of one cluster, as plain JSON. The official client supplies credentials, TLS and proxies."""

import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from txi_backend.core.secrets import mask, remember
from txi_backend.errors import InputError, LaunchError
from txi_backend.serving.network_errors import network_cause
from txi_backend.serving.runtimes.kubernetes.known_clusters import Place
from txi_backend.serving.runtimes.offhost.instance import pump

Object = dict[str, Any]

NEEDED = {
    "jobs": ("create", "list", "patch", "delete"),
    "services": ("create", "list"),
    "secrets": ("create",),
    "pods": ("list",),
    "pods/log": ("get",),
    "pods/portforward": ("get", "create"),
    "events": ("list",),
}
"""The permissions that txi needs. A port-forward is a `get`, which newer API servers also check as a `create`."""
_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_CONNECT_S, _ANSWER_S, _OUTAGE_S = 5.0, 30.0, 60.0
_BINARY, _CLOSE = 2, 8  # WebSocket opcodes.
_ROLE = "Ask the cluster's administrator for the role in docs/runtimes.md, or set another kubernetes.namespace."


class RefusedError(LaunchError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class _OutageError(LaunchError):
    """The API server is unreachable or failing, which may be temporary."""


class Cluster:
    """A client for one namespace. It connects when it is first used."""

    def __init__(self, place: Place) -> None:
        self._asked, self._has_answered = place, False

    @property
    def place(self) -> Place:
        """The kubeconfig, context and namespace with defaults filled in, so they mean the same in another shell."""
        return self._connection[1]

    def __str__(self) -> str:
        place = self.place
        return f"namespace {place.namespace}" + (f" of {place.context}" if place.context else "")

    @cached_property
    def _connection(self) -> tuple[Any, Place]:
        try:
            from kubernetes import client, config
        except ImportError:
            raise LaunchError("Kubernetes needs its client: pip install 'txi-backend[kubernetes]'") from None
        asked, settings = self._asked, client.Configuration()
        listed = (asked.kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
        paths = [Path(path).expanduser().absolute() for path in listed if path]
        files = os.pathsep.join(str(path) for path in paths if path.is_file())
        if not files and (asked.context or "KUBERNETES_SERVICE_HOST" not in os.environ):
            raise LaunchError(f"there is no kubeconfig at {os.pathsep.join(listed)}. Set KUBECONFIG to your cluster's.")
        try:
            if files:
                contexts, current = _contexts(files, asked.context)
                config.load_kube_config(files, current, settings)
                place = Place(files, current, asked.namespace or contexts[current].get("namespace") or "default")
            else:
                config.load_incluster_config(settings)
                place = Place(namespace=asked.namespace or (_ACCOUNT / "namespace").read_text().strip())
        except Exception as error:  # The client raises its own errors, YAML's and those of login plugins.
            cause = "it is not valid YAML" if "yaml" in type(error).__module__ else mask(str(error))
            raise InputError(
                f"cannot use {files or 'the service account of this pod'}: {cause.rstrip('.')}. "
                "Check kubernetes.context against `kubectl config get-contexts`."
            ) from None
        if not settings.verify_ssl:  # The kubeconfig asks for this, so do not warn at every request.
            import urllib3

            urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
        return client.ApiClient(settings), place

    def create(self, manifest: Object) -> Object:
        return self._call("POST", self._path(f"{manifest['kind'].lower()}s"), manifest)

    def find(self, kind: str, **query: str) -> list[Object]:
        """List objects. A cluster that has answered before gets time to recover, since its pods keep running."""
        deadline = time.monotonic() + _OUTAGE_S * self._has_answered
        while True:
            try:
                return list(self._call("GET", self._path(kind, **query), part="items")["items"] or ())
            except _OutageError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(1)

    def patch_job(self, name: str, change: Object) -> None:
        self._call("PATCH", self._path(f"jobs/{name}"), change)

    def delete_job(self, job: Object) -> None:
        """Delete the Job and everything that it owns, but never a newer Job with the same name."""
        options = {"propagationPolicy": "Background", "preconditions": {"uid": job["metadata"]["uid"]}}
        try:
            self._call("DELETE", self._path(f"jobs/{job['metadata']['name']}"), options)
        except RefusedError as error:
            if error.status not in (404, 409):
                raise

    def log(self, pod: str, container: str, *, tail: int | None = None, follow: bool = False) -> Iterator[bytes]:
        query = {"container": container, "follow": str(follow).lower()} | (
            {} if tail is None else {"tailLines": str(tail)}
        )
        try:
            with self._response("GET", self._path(f"pods/{pod}/log", **query), None, patient=follow) as response:
                yield from response.stream(1 << 16)
        except RefusedError as error:
            if error.status not in (400, 404):  # Not started yet, or gone.
                raise

    def check_rights(self) -> None:
        """List all missing permissions before creating anything. Without `delete`, a launch could not be undone."""
        missing = []
        for name, verbs in NEEDED.items():
            resource, _, part = name.partition("/")
            about = {"group": "batch" if name == "jobs" else "", "resource": resource, "subresource": part}
            for verb in verbs:
                review = {"spec": {"resourceAttributes": about | {"verb": verb, "namespace": self.place.namespace}}}
                said = self._call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review, "status")
                missing += [] if said["status"]["allowed"] else [f"{verb} {name}"]
        if missing:
            raise LaunchError(f"forbidden: in {self}, this account may not {', '.join(missing)}.\n  {_ROLE}")

    def carry(self, near: socket.socket, pod: str, port: int) -> None:
        """Relay one connection to a pod's port. The client's own port-forward would buffer a whole upload in memory."""
        from kubernetes.stream.ws_client import create_websocket

        settings = self._connection[0].configuration
        url = "ws" + settings.host.removeprefix("http") + self._path(f"pods/{pod}/portforward", ports=str(port))
        headers = self._credentials() | {"sec-websocket-protocol": "v4.channel.k8s.io"}
        far, greeted = create_websocket(settings, url, headers), set()

        def receive() -> bytes | None:
            opcode, frame = far.recv_data_frame(True)
            if opcode == _CLOSE:
                return None
            if opcode != _BINARY or not frame.data:
                return b""
            if frame.data[0] not in greeted:  # Channel 0 has data and 1 has errors. Each starts with the port.
                greeted.add(frame.data[0])
                return b""
            return None if frame.data[0] else bytes(frame.data[1:])

        try:
            pump(near, far.sock, lambda data: far.send_binary(b"\0" + data), receive)
        finally:
            with suppress(OSError):
                near.shutdown(socket.SHUT_RDWR)
            far.close(timeout=1)

    def _path(self, rest: str, **query: str) -> str:
        group = "/apis/batch/v1" if rest.startswith("jobs") else "/api/v1"
        return f"{group}/namespaces/{self.place.namespace}/{rest}" + (f"?{urlencode(query)}" if query else "")

    def _credentials(self) -> dict[str, str]:
        """The authentication headers. They are read for each request, because the client renews expired tokens."""
        found = {each["key"]: each["value"] for each in self._connection[0].configuration.auth_settings().values()}
        remember(*(value.split()[-1] for value in found.values() if value))
        return {name.lower(): value for name, value in found.items() if value}

    def _call(self, method: str, path: str, body: Object | None = None, part: str = "metadata") -> Object:
        """Call the API. `part` is a key that every real answer from Kubernetes has."""
        with self._response(method, path, body) as response, suppress(ValueError):
            if isinstance(said := json.loads(response.data), dict) and part in said:
                self._has_answered = True
                return said
        raise LaunchError(f"what answers for {self} is not a Kubernetes API; check the kubeconfig.")

    @contextmanager
    def _response(self, method: str, path: str, body: Object | None, patient: bool = False) -> Iterator[Any]:
        import urllib3

        client = self._connection[0]
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            response = client.rest_client.pool_manager.request(
                method,
                client.configuration.host + path,
                body=None if body is None else json.dumps(body),
                headers=self._credentials() | {"content-type": kind, "user-agent": "txi"},
                timeout=urllib3.Timeout(connect=_CONNECT_S, read=None if patient else _ANSWER_S),
                retries=urllib3.Retry(2, connect=1, status_forcelist=(429, 503), raise_on_status=False),
                preload_content=False,
            )
            with closing(response):
                if response.status >= 400:
                    raise self._refusal(response.status, response.data)
                yield response
        except (urllib3.exceptions.HTTPError, OSError) as error:
            cause = network_cause(error) or error
            raise _OutageError(
                mask(f"cannot reach the cluster at {client.configuration.host}: {cause}.\n")
                + "  Check the network or VPN, and that `kubectl get pods` works."
            ) from None

    def _refusal(self, status: int, data: bytes) -> LaunchError:
        said = f"HTTP {status}"
        with suppress(ValueError, LookupError, TypeError):
            said = json.loads(data)["message"].rstrip(".")
        if status >= 500 or status == 429:
            return _OutageError(
                mask(f"Kubernetes failed, in {self}: {said}.\n  Try again when `kubectl get pods` works.")
            )
        advice = {
            401: "Log in to the cluster again; `kubectl get pods` must work.",
            403: "Free some of the quota." if "quota" in said else _ROLE,
            404: "Check kubernetes.namespace.",
            409: "An endpoint of this name exists. Pass --replace, or choose another --name.",
        }.get(status, "Check the kubernetes settings; `txi plan --format kubernetes` shows what txi sends.")
        return RefusedError(mask(f"Kubernetes refused, in {self}: {said}.\n  {advice}"), status)


def _contexts(files: str, asked: str | None) -> tuple[dict[str, Object], str]:
    """All contexts and the chosen one's name. As in kubectl, the first file wins. The client cannot list these."""
    import yaml

    trees = [yaml.safe_load(Path(file).read_text()) or {} for file in files.split(os.pathsep)]
    contexts = {each["name"]: each["context"] for tree in reversed(trees) for each in tree.get("contexts") or ()}
    name = asked or next(filter(None, (tree.get("current-context") for tree in trees)), None)
    if name is None or name not in contexts:
        raise LookupError(f"it has no context {name}" if name else "it has no current context")
    return contexts, name
