"""HAProxy from this machine, as a program and as an image that stands in for the pinned one."""

import hashlib
import io
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

from tests.support import need
from tests.support.engines import BASE_IMAGE
from txi_backend.serving import router

# Like the official image, it runs as a user without rights and is stopped with SIGUSR1.
_DOCKERFILE = f"""FROM {BASE_IMAGE}
COPY haproxy /usr/local/sbin/
COPY lib /opt/haproxy/
ENV LD_LIBRARY_PATH=/opt/haproxy
STOPSIGNAL SIGUSR1
USER 99
CMD ["haproxy", "-f", "/usr/local/etc/haproxy/haproxy.cfg"]
"""


def haproxy():
    program = shutil.which("haproxy") or shutil.which("haproxy", path=router.FOLDERS)
    need(program, "HAProxy is not installed")
    return program


def router_image(client):
    program = Path(haproxy())
    tag = f"txi-test-router:{hashlib.sha256(program.read_bytes() + _DOCKERFILE.encode()).hexdigest()[:12]}"
    if not client.images.list(tag):
        linked = re.findall(r"=> (/\S+)", subprocess.check_output(["ldd", program], text=True))
        context = io.BytesIO()
        with tarfile.open(fileobj=context, mode="w", dereference=True) as archive:
            archive.add(program, "haproxy")
            for library in map(Path, linked):
                if not re.match(r"lib(c|m|stdc\+\+|gcc_s)\.so", library.name):
                    archive.add(library, f"lib/{library.name}")
            entry = tarfile.TarInfo("Dockerfile")
            entry.size = len(_DOCKERFILE)
            archive.addfile(entry, io.BytesIO(_DOCKERFILE.encode()))
        context.seek(0)
        client.images.build(fileobj=context, custom_context=True, tag=tag, rm=True)
    return tag
