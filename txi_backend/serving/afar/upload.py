"""This machine's side of an upload: which files go, from where, and how far it has come."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from txi_backend.config.values import Reporter
from txi_backend.serving.launch import Cargo
from txi_backend.serving.models.cache import show_bytes
from txi_backend.serving.models.files import is_weights


@dataclass(frozen=True)
class Parcel:
    source: Path
    target: str
    size: int


def offered(cargoes: Sequence[Cargo]) -> list[Parcel]:
    """Weights come last, so that a folder that has them is whole."""
    parcels = {
        str(cargo.target / file): (cargo.folder / file, size if cargo.repo else (cargo.folder / file).stat().st_size)
        for cargo in cargoes
        for file, size in cargo.sizes.items()
    }
    return sorted((Parcel(source, target, size) for target, (source, size) in parcels.items()), key=_is_weights)


def _is_weights(parcel: Parcel) -> bool:
    return is_weights(parcel.source.name)


def make_ready(cargoes: Sequence[Cargo], wanted: Collection[Parcel], reporter: Reporter) -> Callable[[int], None]:
    """Download here what could not be downloaded there. Gives the function that counts uploaded bytes."""
    sources = {parcel.source for parcel in wanted}
    for cargo in cargoes:
        sizes = {file: size for file, size in cargo.sizes.items() if cargo.folder / file in sources}
        if cargo.repo and cargo.commit and sizes:
            from txi_backend.serving.models.hub import download

            download(cargo.repo, cargo.commit, sizes, reporter)
    total, done = sum(parcel.size for parcel in wanted), 0
    if wanted:
        reporter.say(f"Uploading the model ({show_bytes(total)})")

    def sent(size: int) -> None:
        nonlocal done
        done += size
        reporter.progress("Uploading the model", min(done, total), total)

    return sent
