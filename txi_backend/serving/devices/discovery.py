"""Lists the host's GPUs, hidden and reordered by the visibility variables as the vendors' runtimes would."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from txi_backend.errors import InputError
from txi_backend.serving.devices import nvidia, rocm, sysfs
from txi_backend.serving.facts import Gpu, Inventory

VISIBILITY_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "NVIDIA_VISIBLE_DEVICES",
    "AMD_VISIBLE_DEVICES",
)
"""These refer to the host's GPUs, so they never reach a server. A toolkit has already applied the last two."""


def discover(host_root: Path, environ: Mapping[str, str]) -> Inventory:
    """NVIDIA's GPUs, then AMD's, each counted from 0 after the visibility variables.

    /sys and /dev are read under `host_root`. NVML is a library, so it is asked whatever the root is.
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


def matching(name: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs that an index, a MIG `GPU:INSTANCE`, or a UUID or its beginning could mean."""
    if name.isdecimal():
        return [gpu for gpu in gpus if gpu.index == int(name)]
    if name.upper().startswith(("GPU-", "MIG-")):
        return [gpu for gpu in gpus if (gpu.uuid or "").lower().startswith(name.lower())]
    return [gpu for gpu in gpus if name == gpu.number]


def visible(gpus: Sequence[Gpu], environ: Mapping[str, str]) -> tuple[tuple[Gpu, ...], tuple[str, ...]]:
    """One vendor's visible GPUs, renumbered, and a note for each variable that hid some."""
    names = ["CUDA_VISIBLE_DEVICES"]
    if gpus and gpus[0].vendor == "amd":
        use_cuda = not environ.get("HIP_VISIBLE_DEVICES") and "CUDA_VISIBLE_DEVICES" in environ
        names = ["ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES" if use_cuda else "HIP_VISIBLE_DEVICES"]
    notes = []
    for name in names:
        if name in environ:
            left = _masked(gpus, environ[name], skip_repeats=name != names[0])
            if len(left) < len(gpus):
                notes.append(
                    f"{name}={environ[name]!r} leaves {len(left)} of {len(gpus)} {gpus[0].vendor.upper()} GPUs "
                    "visible, and ids count within those; change or unset it to reach the others."
                )
            gpus = left
    return tuple(gpus), tuple(notes)


def _masked(gpus: Sequence[Gpu], mask: str, skip_repeats: bool) -> list[Gpu]:
    """The GPUs that a variable lists. The list ends at its first bad entry, which is why `-1` means no GPU."""
    kept: list[Gpu] = []
    for entry in map(str.strip, mask.split(",")):
        found = matching(entry, gpus)
        # CUDA takes the index of a MIG card to mean its first instance.
        if not found or (len(found) > 1 and not entry.isdecimal()) or (found[0] in kept and not skip_repeats):
            break
        if found[0] not in kept:
            kept.append(found[0])
    return [replace(gpu, index=index) for index, gpu in enumerate(kept)]
