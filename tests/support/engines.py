"""The faulty server as an engine: a program on PATH, or a small image without PyTorch."""

import hashlib
import io
import json
import os
import signal
import subprocess
import sys
import tarfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support import TXI, need, signal_all

SUPPORT = Path(__file__).parent
BASE_IMAGE = os.environ.get("TXI_TEST_BASE_IMAGE", "python:3.11-slim")


def scripted_image(client):
    import docker

    files = {name: (SUPPORT / name).read_bytes() for name in ("scripted.py", "faulty.py")}
    files["Dockerfile"] = f'FROM {BASE_IMAGE}\nCOPY *.py /\nENTRYPOINT ["python3", "/faulty.py"]\n'.encode()
    tag = f"txi-test-scripted:{hashlib.sha256(b''.join(files.values())).hexdigest()[:12]}"
    if not client.images.list(tag):
        context = io.BytesIO()
        with tarfile.open(fileobj=context, mode="w") as archive:
            for name, content in files.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
        context.seek(0)
        try:
            client.images.build(fileobj=context, custom_context=True, tag=tag, rm=True)
        except docker.errors.BuildError as error:
            need(False, f"no base image; name one with Python in TXI_TEST_BASE_IMAGE ({error})")
    return tag


def scripted_program(folder):
    """Makes `folder` one to put on PATH."""
    for name in ("text-generation-launcher", "text-embeddings-router"):
        (folder / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" "{SUPPORT / "faulty.py"}" "$@"\n')
        (folder / name).chmod(0o755)
    return folder


@dataclass
class Stand:
    """One test's own user, on one runtime."""

    runtime: str
    model: Path
    user: str
    image: str | None = None
    client: object = None

    def config(self, fault="", scripted="", **settings):
        environment = [f"FAULT={fault}", f"SCRIPTED={scripted}", *settings.pop("environment", ())]
        environment += ["TXI_USER"] if self.runtime in ("apptainer", "slurm") else []  # So that `processes` finds it.
        where = {"runtime": self.runtime} | ({"image": self.image} if self.image else {})
        return {"model": str(self.model), "engine": "tgi", "environment": environment} | where | settings

    def args(self, fault="", scripted="", **settings):
        config = self.config(fault, scripted, **settings)
        return [config.pop("model"), *(f"--set=server.{key}={json.dumps(value)}" for key, value in config.items())]

    def spawn(self, *args, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        return subprocess.Popen([*TXI, *map(str, args)], **options)

    def containers(self):
        listed = self.client.api.containers(all=True, filters={"label": "txi.token"}) if self.client else ()
        return [each for each in listed if self.user in each["Labels"].get("txi.lease", "")]

    def processes(self):
        """Everything that runs as this test's user: commands, servers and watchdogs."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.pid != os.getpid() and self._owns(process.environ()):
                    found.append(process)
        return found

    def _owns(self, environ):
        # Apptainer's own processes have only the container's config in their environment.
        return environ.get("TXI_USER") == self.user or self.user in environ.get("ENGINE_CONFIG1", "")

    def servers(self):
        """Containers and processes, less the watchdogs and Apptainer's own. Found without txi's help."""
        found = [each["Names"] for each in self.containers()]
        for process in self.processes():
            with suppress(psutil.Error):
                if "TXI_SERVER_TOKEN" in process.environ():
                    found.append(process.cmdline())
        return found

    def clean_up(self):
        found = set(self.processes())
        for process in list(found):
            with suppress(psutil.Error):  # Apptainer's FUSE helpers have none of the user's variables.
                found.update(process.children(recursive=True))
        signal_all(found, signal.SIGKILL)
        for container in self.containers():
            with suppress(Exception):
                self.client.api.remove_container(container["Id"], force=True)
