"""Writes a copy of a model with random weights, without downloading the real ones."""

import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from txi_backend.core.display import show_bytes
from txi_backend.core.types import Notice, Reporter
from txi_backend.errors import InputError
from txi_backend.serving.facts import ModelInfo
from txi_backend.serving.models.cache import build_once, entry_path, require_space, run_program
from txi_backend.serving.models.formats import Tensor, header_bytes, read_tensors
from txi_backend.serving.models.local import Listing, check_files, file_sizes, fingerprint, has_weights, is_weights

WARNING = Notice(
    "random_weights",
    "The weights are random, so the outputs mean nothing. Dense models run at their usual speed, but "
    "mixture-of-experts routing and speculation are skewed, and replies do not end where real ones would.",
)

_SINGLE = "model.safetensors"
_STRUCTURAL = re.compile(r"(position_ids|inv_freq|g_idx|weight_shape|quant_map|quant_state\.\w+)$")
"""Matches the small tensors that describe the layout and are not learned. They are copied from the real model."""
_SKELETON_S = 600.0
STD = 0.02
"""The standard deviation with which transformers initializes most models."""

_POOL = 1 << 21
_WINDOW = 1_048_573  # This is a prime, so that slices do not line up with a matrix's rows.
_PLAIN = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BOOL": "?"}
_PLAIN |= {f"{sign}{bits}": f"<{sign.lower()}{bits // 8}" for sign in "IU" for bits in (8, 16, 32, 64)}
_FLOAT8 = {"F8_E4M3": (3, 7), "F8_E5M2": (2, 15), "F8_E4M3FNUZ": (3, 8), "F8_E5M2FNUZ": (2, 16)}
"""The mantissa bits and the exponent bias of each 8-bit float type."""
_PACKED = ("F4", "F6_E2M3", "F6_E3M2")
_SCALE = re.compile(r"(^|_)scales?(_inv|_2|_ub)?$|^absmax$|^SCB$")


def describe_copy(original: ModelInfo, cache: Path) -> ModelInfo:
    """Describe the copy that `write_copy` makes of `original`, whether or not it exists yet."""
    if original.weights in ("gguf", "tensorrt"):
        raise InputError(
            f"no_weights cannot imitate {original.name}, a {original.weights} model. "
            "Name the model that it was made from, or drop no_weights."
        )
    digest = original.revision or fingerprint(original.path, original.files)
    folder = entry_path(cache, "no_weights", original.name, digest)
    if folder.is_dir():
        sizes = file_sizes(folder, depth=2)
        files = tuple(sizes)
    elif _has_headers(original):
        files, sizes = original.files, dict(original.sizes)
    else:
        _require_transformers(original)
        sizes = {file: size for file, size in original.sizes.items() if not _is_replaced(file)}
        files = (*sizes, _SINGLE)
    return replace(
        original,
        source="no_weights",
        root=folder,
        path=folder,
        weights="safetensors",
        files=files,
        sizes=sizes,
        linked=(),
        warnings=(*(notice for notice in original.warnings if notice.code != "missing_weights"), WARNING),
    )


def write_copy(model: ModelInfo, open_source: Callable[[], Listing], remote_code: bool, reporter: Reporter) -> None:
    def build(folder: Path) -> None:
        source = open_source()
        generated = [file for file in model.files if file.endswith(".safetensors")]
        if not source.commit:
            check_files(source.folder, [file for file in model.files if file in source.sizes or file != _SINGLE])
        for file in model.files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            if file not in generated:
                shutil.copyfile(source.locate(file), folder / file)
        headers = {
            file: read_tensors(source, file) if file in model.sizes else _skeleton(model, folder, remote_code)
            for file in generated
        }
        _write_weights(model.name, source, headers, folder, reporter)

    build_once(model.path, build, reporter)


def _has_headers(model: ModelInfo) -> bool:
    return model.weights == "safetensors" and has_weights(model.files)


def _is_replaced(file: str) -> bool:
    return (is_weights(file) or file.endswith(".index.json")) and ("/" not in file or file.startswith("onnx/"))


def _require_transformers(model: ModelInfo) -> None:
    problem = f"{model.name} has no safetensors files here to read the tensors' shapes from"
    if model.configs["config.json"].get("quantization_config"):
        raise InputError(
            f"{problem}, and a quantized model's shapes do not follow from its config. "
            "Name a copy that has safetensors, or name the unquantized model and set quantize."
        )
    if not (find_spec("transformers") and find_spec("torch")):
        raise InputError(f"{problem}, so no_weights needs transformers and PyTorch: pip install 'txi-backend[builtin]'")


def _skeleton(model: ModelInfo, folder: Path, remote_code: bool) -> list[Tensor]:
    out = folder / ".tensors.json"
    command = [sys.executable, "-P", str(Path(__file__).with_name("skeleton.py")), str(folder), str(out)]
    run_program(
        command + ["--trust-remote-code"] * remote_code,
        folder,
        _SKELETON_S,
        f"Building {model.name} from its config with transformers",
        "Upgrade transformers, set trust_remote_code if the model has code of its own, or drop no_weights.",
    )
    tensors = [Tensor(name, dtype, tuple(shape), size) for name, dtype, shape, size in json.loads(out.read_text())]
    out.unlink()
    # Wider types come first, so that every tensor is aligned.
    return sorted(tensors, key=lambda tensor: -int(re.sub(r"\D", "", tensor.dtype) or 8))


def _write_weights(
    name: str, source: Listing, headers: Mapping[str, Sequence[Tensor]], folder: Path, reporter: Reporter
) -> None:
    total, done = sum(tensor.size for tensors in headers.values() for tensor in tensors), 0
    remedy = "Free some space (`txi cache` shows what txi keeps), or set TXI_CACHE to a folder on a larger disk."
    require_space(folder.parent, total, f"A copy of {name} with random weights", remedy)
    random_data = RandomData({tensor.name: tensor for tensors in headers.values() for tensor in tensors})
    reporter.say(f"Writing random weights for {name} ({show_bytes(total)})")
    for file, tensors in headers.items():
        with (folder / file).open("wb") as out:
            out.write(header_bytes(tensors))
            for tensor in tensors:
                real = b""
                if tensor.offset and tensor.size and _STRUCTURAL.search(tensor.name):
                    real = source.read(file, tensor.offset, tensor.size)
                for data in [real] if len(real) == tensor.size else random_data.data(tensor):
                    done += out.write(data)
                    reporter.progress("Writing random weights", done, total)
            # Otherwise the kernel would write the file during the benchmark, or a crash would leave holes in it.
            out.flush()
            os.fsync(out.fileno())


class RandomData:
    """Generates tensor data at the speed of a disk, at a scale that keeps activations finite.

    Drawing normal numbers is slower than writing them. So each kind of value is drawn once into a pool, and tensors
    are made of slices of it at random offsets. Memory use is a few pools, whatever the model's size.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` must be all of the model's, because a scale's value depends on the weight that it multiplies."""
        self._tensors = tensors
        self._random = np.random.default_rng(0)
        self._pools: dict[tuple[str, float | None], NDArray[np.generic]] = {}
        known = {*_PLAIN, *_FLOAT8, *_PACKED, "BF16", "F8_E8M0"}
        for tensor in tensors.values():
            if tensor.dtype not in known:
                raise InputError(f"no_weights cannot make {tensor.name}, of type {tensor.dtype}. Use the real weights.")

    def data(self, tensor: Tensor) -> Iterator[memoryview]:
        key = (tensor.dtype, self._constant(tensor))
        if key not in self._pools:
            self._pools[key] = self._pool(*key)
        pool, left = self._pools[key], tensor.size
        while left:
            start = int(self._random.integers(_POOL - _WINDOW))
            window = pool[start : start + _WINDOW].view(np.uint8)[:left]
            left -= len(window)
            yield window.data

    def _constant(self, tensor: Tensor) -> float | None:
        """Return the value that fills a tensor, or None if the tensor should be random."""
        module, _, leaf = tensor.name.rpartition(".")
        if tensor.dtype == "F8_E8M0" or (tensor.dtype == "U8" and _SCALE.search(leaf)):
            return 120  # This type holds only an exponent, and 120 means 2 ** -7.
        if _SCALE.search(leaf):
            siblings = (self._tensors.get(f"{module}.{name}") for name in ("weight", "qweight", "weight_packed"))
            weight = next((sibling.dtype for sibling in siblings if sibling), "F")
            if weight[0] not in "IU" or leaf.startswith(("input", "k_", "v_")):
                return 1
            # Uniform integers have a deviation of 74 in 8 bits, and of about 6 in 4 bits less their zero point.
            return STD / (74 if weight == "I8" else 6)
        if tensor.dtype in ("I64", "U64"):
            return 0  # These are indices and counters.
        if tensor.dtype == "BOOL" or leaf == "running_var":
            return 1
        if leaf in ("bias", "beta", "running_mean"):
            return 1 if len(tensor.shape) == 4 else 0  # A bias with four dimensions is an attention mask.
        is_norm = len(tensor.shape) == 1 or "norm" in module.rpartition(".")[2].lower()
        return 1 if is_norm and leaf in ("weight", "gamma") else None

    def _pool(self, dtype: str, constant: float | None) -> NDArray[np.generic]:
        if dtype in _PACKED or (dtype[0] in "IU" and constant is None):
            return np.frombuffer(self._random.bytes(_POOL * 4), np.uint32)
        if constant is None:
            return _encode(self._random.standard_normal(_POOL, np.float32) * np.float32(STD), dtype)
        return np.tile(_encode(np.array([constant], np.float32), dtype), _POOL)


def _encode(values: NDArray[np.float32], dtype: str) -> NDArray[np.generic]:
    if dtype == "BF16":
        return ((values.view(np.uint32) + 0x8000) >> 16).astype("<u2")
    if dtype not in _FLOAT8:
        return values.astype(_PLAIN.get(dtype, "u1"))
    bits, bias = _FLOAT8[dtype]
    exponent, mantissa = np.divmod(np.arange(120), 2**bits)  # Higher codes include infinity and NaN.
    levels = (np.minimum(exponent, 1) + mantissa / 2**bits) * 2.0 ** (np.maximum(exponent, 1) - bias)
    codes = np.searchsorted((levels[1:] + levels[:-1]) / 2, np.abs(values)).astype(np.uint8)
    return np.where((values < 0) & (codes > 0), codes | 0x80, codes)  # Negative zero is NaN in the FNUZ types.
