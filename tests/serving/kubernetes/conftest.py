"""Each test has a namespace of its own, and txi has there only the role that the manual gives."""

import fcntl
import io
import json
import os
import re
import subprocess
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from tests.support import need, wait_for
from tests.support.engines import Stand
from tests.support.models import model_folder
from txi_backend.serving.images import image_tag

MANUAL = (Path(__file__).parents[3] / "docs" / "runtimes.md").read_text()
ROLE = re.search(r"txi needs this role:\s+```yaml\n(.*?)```", MANUAL, re.DOTALL)[1]


@dataclass
class ClusterStand(Stand):
    admin: str = ""

    def kubectl(self, *args, text=None):
        command = ["kubectl", "--kubeconfig", self.admin, "--namespace", self.user, *args]
        done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get(self, kinds, *args):
        return json.loads(self.kubectl("get", kinds, "-o", "json", *args))["items"]

    def servers(self):
        return [f"{each['kind']}/{each['metadata']['name']}" for each in self.get("jobs,pods,services,secrets")]

    def emptied(self):
        return wait_for(lambda: not self.servers() or time.sleep(0.5), timeout=90)  # Each look starts a kubectl.

    def give_node(self, resource, count):
        [node] = self.get("nodes")
        name, patch = node["metadata"]["name"], json.dumps({"status": {"capacity": {resource: str(count)}}})
        self.kubectl("patch", "node", name, "--subresource=status", "--type=merge", "-p", patch)
        wait_for(lambda: self.get("nodes")[0]["status"]["allocatable"].get(resource) == str(count))


@pytest.fixture(scope="session")
def admin():
    """Only a cluster that was made for the tests is ever used."""
    need(os.environ.get("TXI_TEST_IMPORT"), "no test cluster; run under .ci/with-kubernetes")
    return os.environ["KUBECONFIG"]


@pytest.fixture(scope="session")
def images(admin, docker_client, image):
    """The scripted server, and the built-in one less its gigabytes of PyTorch, which a test mounts instead."""
    client, builtin = image_tag("client"), "txi-test-builtin:mounted"
    need(docker_client.images.list(client), "the client image is not built; run `txi image build client`")
    recipe = f'FROM {client}\nENTRYPOINT ["python", "-m", "txi_backend.builtin", "--hostname", "0.0.0.0"]\n'
    with Path(admin).with_name("imported").open("a+") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        record.seek(0)
        if (stamp := docker_client.images.get(client).id + image) not in record.read():
            docker_client.images.build(fileobj=io.BytesIO(recipe.encode()), tag=builtin, rm=True)
            command = f"docker save {client} {image} {builtin} | {os.environ['TXI_TEST_IMPORT']}"
            subprocess.run(command, shell=True, check=True, capture_output=True, timeout=280)
            record.write(stamp)
    return {"scripted": image, "builtin": builtin}


@pytest.fixture
def cluster(admin, images, tmp_path, monkeypatch):
    user = f"test-{uuid.uuid4().hex[:12]}"
    stand = ClusterStand("kubernetes", model_folder(tmp_path / "tiny"), user, images["scripted"], admin=admin)
    stand.kubectl("create", "namespace", user)
    stand.kubectl("apply", "-f", "-", text=ROLE)
    stand.kubectl("create", "serviceaccount", "txi")
    stand.kubectl("create", "rolebinding", "txi", "--role=txi", f"--serviceaccount={user}:txi")
    kubeconfig = yaml.safe_load(Path(admin).read_text())
    kubeconfig["users"][0]["user"] = {"token": stand.kubectl("create", "token", "txi").strip()}
    kubeconfig["contexts"][0]["context"]["namespace"] = user
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    for name, value in {"KUBECONFIG": "kubeconfig", "TXI_STATE": "state"}.items():
        monkeypatch.setenv(name, str(tmp_path / value))
    monkeypatch.setenv("TXI_USER", user)
    monkeypatch.chdir(tmp_path)
    yield stand
    stand.clean_up()
    stand.kubectl("delete", "namespace", user, "--wait=false")
