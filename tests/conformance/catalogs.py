"""Compares an engine's catalog of models with that engine's source. docs/development.md says how to move a pin.

The source is only read, and never imported, so none of the engine's dependencies is needed.
"""

import argparse
import ast
import json
import re
import sys
from pathlib import Path

from txi_backend.serving.engines.support import CATALOGS


class UnreadableSource(Exception):
    pass


def find(root, path):
    """A file or folder of a checkout, or of an installed package given by its own folder or by its parent."""
    for candidate in (root / path, root.parent / path, root / "python" / path, root / "src" / path):
        if candidate.exists():
            return candidate
    raise UnreadableSource(f"{root} has no {path}. Give the engine's checkout, or its folder in site-packages.")


def assigned(file, pattern):
    """The expressions that a Python file assigns to the names that match."""
    found = []
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if re.fullmatch(pattern, getattr(target, "id", "")):
                found.append(node.value)
    return found


def strings(nodes):
    return {
        part.value
        for node in nodes
        for part in ast.walk(node)
        if isinstance(part, ast.Constant) and isinstance(part.value, str)
    }


def keys(nodes):
    return strings(key for node in nodes if isinstance(node, ast.Dict) for key in node.keys if key)


def library_types(transformers, pattern):
    """The model types in some of the automatic mappings of Transformers."""
    if transformers is None:
        raise UnreadableSource("This engine falls back to Transformers. Give the version that it uses as TRANSFORMERS.")
    tables = assigned(find(transformers, "transformers/models/auto/modeling_auto.py"), pattern)
    pairs = (node for table in tables for node in ast.walk(table) if isinstance(node, ast.Tuple) and node.elts)
    return {kind for kind in strings(pair.elts[0] for pair in pairs) if not kind.endswith("Model")}


def read_tgi(source, transformers):
    text = find(source, "server/text_generation_server/models/__init__.py").read_text()
    methods = re.findall(r"\bmethod (?:in|==) (\{[^}]*\}|\"[^\"]+\")", text)
    return {
        "model_types": {*re.findall(r'"type": "([^"]+)"', text), *re.findall(r'model_type == "([^"]+)"', text)}
        | set(re.findall(r'"([^"]+)"', " ".join(re.findall(r"model_type in \[[^\]]*\]", text)))),
        "transformers_types": library_types(transformers, "MODEL_FOR_(SEQ_TO_SEQ_)?CAUSAL_LM_MAPPING_NAMES"),
        "quantization": set(re.findall(r'"([^"]+)"', " ".join(methods))),
    }


def read_tei(source, _):
    backend = find(source, "backends/candle/src")
    text = (backend / "lib.rs").read_text()
    names = {}
    body = "".join(re.findall(r"\nenum Config \{(.*?)\n\}", text, re.DOTALL))
    for attributes, variant in re.findall(r"((?:\s*#\[.*)*)\s*(\w+)\(", body):
        usual = [] if "rename" in attributes else [re.sub(r"(?<=.)(?=[A-Z])", "-", variant).lower()]
        names[variant] = usual + re.findall(r'"([^"]+)"', attributes)
    gpu_only = re.findall(r"\(Config::(\w+)\(_\), Device::Cpu[^\n]*=> Err", text)
    # A model's plain implementation decides, unless it has only one for flash attention, and those do not classify.
    plain = "".join(file.read_text() for file in (backend / "models").glob("*.rs") if "flash" not in file.name)
    refusing = re.findall(r"`classifier` model type is not supported for (\w+)\"", plain)
    embed_only = [variant for variant in names if variant in gpu_only or variant.startswith(tuple(refusing))]
    return {
        "model_types": {name for variant in names for name in names[variant]},
        "gpu_only": {name for variant in gpu_only for name in names[variant]},
        "embed_only": {name for variant in embed_only for name in names[variant]},
    }


def read_vllm(source, transformers):
    registry = find(source, "vllm/model_executor/models/registry.py")
    quantization = find(source, "vllm/model_executor/layers/quantization/__init__.py")
    return {
        "generators": keys(assigned(registry, "_(TEXT_GENERATION|MULTIMODAL|TRANSFORMERS_SUPPORTED)_MODELS")),
        "embedders": keys(assigned(registry, "_EMBEDDING_MODELS")),
        "scorers": keys(assigned(registry, r"_(LATE_INTERACTION|REWARD|\w+_CLASSIFICATION)_MODELS")),
        "transformers_types": library_types(transformers, "MODEL_MAPPING_NAMES"),
        "quantization": strings(assigned(quantization, "QuantizationMethods")),
        "rocm_quantization": strings(assigned(find(source, "vllm/platforms/rocm.py"), "supported_quantization")),
    }


def read_sglang(source, transformers):
    files = [file for file in find(source, "sglang/srt/models").rglob("*.py") if "EntryClass" in file.read_text()]
    entries = [node for file in files for value in assigned(file, "EntryClass") for node in ast.walk(value)]
    quantization = ast.parse(find(source, "sglang/srt/layers/quantization/__init__.py").read_text())
    return {
        "architectures": {node.id for node in entries if isinstance(node, ast.Name)},
        "transformers_types": library_types(transformers, "MODEL_MAPPING_NAMES"),
        "quantization": keys(ast.walk(quantization)),
    }


def read_llamacpp(source, _):
    text = find(source, "src/llama-arch.cpp").read_text()
    return {"model_types": set(re.findall(r'\{ LLM_ARCH_\w+,\s+"([\w.-]+)"\s*\}', text)) - {"clip"}}


READERS = {"tgi": read_tgi, "tei": read_tei, "vllm": read_vllm, "sglang": read_sglang, "llamacpp": read_llamacpp}


def differences(old, new):
    """One line for each table that gained names, and one for each that lost some."""
    lines = []
    for table, names in new.items():
        before = set(old.get(table, ()))
        for word, changed in (("gains", names - before), ("loses", before - names)):
            lines += [f"{table} {word} {', '.join(sorted(changed))}"] * bool(changed)
    return lines


def main(arguments=None):
    """Exits 0 if the catalog matches the source or was written, 1 if they differ, and 2 if it cannot tell."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=READERS)
    parser.add_argument("source", type=Path, help="the engine's checkout, or its folder in site-packages")
    parser.add_argument("--transformers", type=Path, help="the same for the Transformers version that it uses")
    parser.add_argument("--write", metavar="VERSION", help="replace the catalog, as that of this version")
    given = parser.parse_args(arguments)
    try:
        tables = READERS[given.engine](given.source, given.transformers)
        if empty := [table for table, names in tables.items() if not names]:
            raise UnreadableSource(
                f"Nothing was found for {', '.join(empty)}. Adapt read_{given.engine} to the source."
            )
    except UnreadableSource as error:
        print(error, file=sys.stderr)
        return 2
    file = CATALOGS / f"{given.engine}.json"
    lines = differences(json.loads(file.read_text()) if file.exists() else {}, tables)
    print("\n".join(lines) or "The catalog matches the source.")
    if given.write:
        catalog = {"version": given.write} | {table: sorted(names) for table, names in tables.items()}
        file.write_text(json.dumps(catalog, indent=0) + "\n")
    return int(bool(lines) and not given.write)


if __name__ == "__main__":
    sys.exit(main())
