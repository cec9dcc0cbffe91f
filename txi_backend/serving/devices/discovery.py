"""One look at the host's GPUs."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from txi_backend.errors import InputError
from txi_backend.serving.devices import nvidia, rocm, sysfs
from txi_backend.serving.devices.visibility import visible
from txi_backend.serving.facts import Inventory


def discover(host_root: Path, environ: Mapping[str, str]) -> Inventory:
    """NVIDIA's GPUs, then AMD's, each counted from 0 after the visibility variables.

    `host_root` is where /sys and /dev are read. NVML is a library, and is asked whatever the root.
    """
    if not host_root.is_dir():
        raise InputError(f"host_root {host_root} is not a folder; give the one that holds the host's sys and dev")
    result = Inventory()
    for name, pci_vendor, found in (
        ("NVIDIA", nvidia.PCI_VENDOR, nvidia.discover(host_root)),
        ("AMD", rocm.PCI_VENDOR, rocm.discover(host_root)),
    ):
        if found == Inventory() and (cards := sysfs.pci_gpus(host_root, pci_vendor)):
            note = (
                f"The {name} GPU at PCI {', '.join(cards)} has no compute driver here; "
                "install one, or in a container pass the GPU in."
            )
            found = replace(found, notes=(note,))
        gpus, masks = visible(found.gpus, environ)
        result = Inventory(result.gpus + gpus, result.problems + found.problems, result.notes + found.notes + masks)
    return result
