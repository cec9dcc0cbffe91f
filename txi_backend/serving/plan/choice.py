"""Chooses the engine, runtime and image that serve a model, and notes why."""

import re
import shutil
from dataclasses import dataclass, replace

from txi_backend.config.server import ServerConfig
from txi_backend.core.types import Notice
from txi_backend.errors import InputError
from txi_backend.serving.engines import ENGINES
from txi_backend.serving.engines.base import Engine, Hardware
from txi_backend.serving.engines.support import Level, Support
from txi_backend.serving.facts import Host, ModelInfo, Vendor
from txi_backend.serving.runtimes import PROCESS, Traits, asks_for_image, traits_on

_BUILTIN = ENGINES["builtin"]
_WEIGHTS = {"gguf": "a GGUF file", "tensorrt": "a built TensorRT engine", "onnx": "ONNX weights"}
_FIRST_DRIVER = {12: 525, 13: 580}
"""The first NVIDIA driver series that supports each major version of CUDA."""


@dataclass(frozen=True)
class EngineChoice:
    engine: Engine
    runtime: Traits
    image: str | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[Notice, ...] = ()
    refusal: str | None = None
    """Why the engine cannot load the model. The planner adds what it finds about memory, and then refuses."""


def choose_engine(config: ServerConfig, host: Host, model: ModelInfo) -> EngineChoice:
    """The engine and runtime, before the hardware is known. `choose_image` may still change an automatic engine."""
    runtime = traits_on(config, host)
    named = ENGINES.get(config.engine) or _engine_of_image(config.image or "")
    if named:
        _refuse_unservable(named, model)
        if named is _BUILTIN and config.runtime == "auto" and not config.image:
            runtime = PROCESS
        notes = (f"The engine is {named.title}, going by the image's name.",) if config.engine == "auto" else ()
        missing = not runtime.uses_image and not _installed(named, host)
        return EngineChoice(named, runtime, notes=notes, warnings=(_missing_program(named),) if missing else ())

    if not (able := able_engines(model)):
        raise InputError(f"No engine serves {_kind(model)}. Use a checkpoint with safetensors weights.")
    usual = able[0]
    note = f"The engine is {usual.title}, the usual one for {_kind(model)}."
    if (
        not runtime.uses_image
        and (best := _best(able, config, model, "nvidia")) is not usual
        and _installed(best, host)
    ):
        return EngineChoice(best, runtime, notes=(_because(best, _verdict(usual, config, model, "nvidia")),))
    if not runtime.uses_image and not _installed(usual, host):
        if _BUILTIN in able:
            return _fallback(f"{usual.program[0]} is not on PATH", usual)
        return EngineChoice(usual, runtime, notes=(note,), warnings=(_missing_program(usual),))
    if config.runtime == "auto" and host.daemon is None and not _asks_for_container(config, host):
        if _BUILTIN in able:
            return _fallback("No container engine is running", usual)
        if _installed(usual, host):
            return EngineChoice(
                usual, PROCESS, notes=(note, "It runs from PATH, since no container engine is running.")
            )
    return EngineChoice(usual, runtime, notes=(note,))


def choose_image(choice: EngineChoice, config: ServerConfig, model: ModelInfo, hardware: Hardware) -> EngineChoice:
    """The choice with its image. An automatic engine gives way if it cannot load the model, or cannot run here."""
    if not choice.runtime.uses_image or config.image:
        image = config.image if choice.runtime.uses_image else None
        return _with_warning(replace(choice, image=image), config, model, hardware.vendor)
    usual, vendor = choice.engine, hardware.vendor
    lack = f"{usual.title} publishes no image for {hardware}"
    others = [engine for engine in able_engines(model) if engine is not _BUILTIN and engine.image(hardware)]
    others_that_load = [each for each in others if _support(each, config, model, vendor).level < Level.UNSUPPORTED]
    runnable = [engine for engine in others_that_load if not _needs_newer_driver(engine, hardware)]
    if config.engine == "auto" and others and (best := _best(others, config, model, vendor)) is not usual:
        reason = _verdict(usual, config, model, vendor) if usual in others else lack
        choice = EngineChoice(best, choice.runtime, notes=(_because(best, reason),))
    if choice.engine in others_that_load and (too_new := _needs_newer_driver(choice.engine, hardware)):
        if config.engine != "auto" or not runnable:
            raise _old_driver(choice.engine, hardware, runnable)
        best = _best(runnable, config, model, vendor)
        choice = EngineChoice(best, choice.runtime, notes=(_because(best, f"{choice.engine.title}'s image {too_new}"),))
    if image := choice.engine.image(hardware):
        ours = choice.engine is _BUILTIN
        note = f"The image is {image}, " + ("from `txi image build`." if ours else f"pinned for {hardware}.")
        return _checked(replace(choice, image=image, notes=(*choice.notes, note)), others, config, model, vendor)

    ways = [f"--engine {engine.name}" for engine in runnable]
    if _BUILTIN in able_engines(model):
        ways.append("--engine builtin")
    if hardware.vendor is None and choice.engine.image(Hardware(hardware.arch, "nvidia")):
        ways.append("an NVIDIA GPU")
    if not runnable and model.weights in ("safetensors", "bin") and ENGINES["llamacpp"].image(hardware):
        ways.append("a GGUF file on llama.cpp")
    if hardware.vendor and choice.engine.image(Hardware(hardware.arch)):
        ways.append("--device cpu")
    raise InputError(f"{lack}. What would work: {', '.join([*ways, 'your own build with --image'])}.")


def _needs_newer_driver(engine: Engine, hardware: Hardware) -> str | None:
    """Why the driver cannot run the engine's pinned image, which would otherwise show only after the pull."""
    if not hardware.driver_cuda or not engine.cuda_major or engine.cuda_major <= hardware.driver_cuda[0]:
        return None
    return f"needs CUDA {engine.cuda_major}, and the driver supports CUDA {'.'.join(map(str, hardware.driver_cuda))}"


def _old_driver(engine: Engine, hardware: Hardware, runnable: list[Engine]) -> InputError:
    ways = [
        f"update the driver to version {_FIRST_DRIVER[engine.cuda_major or 0]} or later",
        f"name a build of {engine.title} for an older CUDA with --image",
        *(f"--engine {other.name}" for other in runnable),
    ]
    return InputError(
        f"The NVIDIA driver is too old for {engine.image(hardware)}: it {_needs_newer_driver(engine, hardware)}. "
        f"What would work: {'; '.join(ways)}. "
        "If you have set up CUDA's forward compatibility, name this image with --image to skip the check."
    )


def _checked(
    choice: EngineChoice, engines: list[Engine], config: ServerConfig, model: ModelInfo, vendor: Vendor | None
) -> EngineChoice:
    """A choice of a pinned image, with what is known about this model on it. `engines` are the alternatives."""
    support, verdict = _support(choice.engine, config, model, vendor), _verdict(choice.engine, config, model, vendor)
    if support.level is Level.SUPPORTED:
        return replace(choice, notes=(*choice.notes, f"{verdict}.")) if support.reason else choice
    # Flags such as vLLM's --hf-overrides replace the config that the verdict was made from.
    if support.level is Level.UNCERTAIN or "override" in str(config.engine_args):
        return replace(choice, warnings=(*choice.warnings, Notice("unlisted_model", f"{verdict}.")))
    levels = {engine.name: _support(engine, config, model, vendor).level for engine in engines if engine.support}
    ways = [f"--engine {name}" for name, level in levels.items() if level == min(levels.values()) < Level.UNSUPPORTED]
    advice = f"Use {' or '.join(ways)}, or a" if ways else "No other pinned engine is known to load it. Name a"
    newer = f"newer build of {choice.engine.title}" if ways else "newer build of an engine"
    return replace(choice, refusal=f"{model.name}: {verdict}. {advice} {newer} with --image.")


def _with_warning(choice: EngineChoice, config: ServerConfig, model: ModelInfo, vendor: Vendor | None) -> EngineChoice:
    """A choice of the user's own image or program, which may load what the pinned version does not."""
    if _support(choice.engine, config, model, vendor).level < Level.UNSUPPORTED:
        return choice
    verdict = _verdict(choice.engine, config, model, vendor)
    message = f"{verdict}. Your {'image' if choice.image else 'program'} may differ, so txi will try it."
    return replace(choice, warnings=(*choice.warnings, Notice("unlisted_model", message)))


def _best(engines: list[Engine], config: ServerConfig, model: ModelInfo, vendor: Vendor | None) -> Engine:
    """The first engine with the best support. One without a catalog never replaces another."""
    if config.engine_args and _support(engines[0], config, model, vendor).level is Level.UNCERTAIN:
        return engines[0]  # The user's flags were written for this one.
    candidates = [engines[0], *(engine for engine in engines[1:] if engine.support)]
    return min(candidates, key=lambda engine: _support(engine, config, model, vendor).level)


def _support(engine: Engine, config: ServerConfig, model: ModelInfo, vendor: Vendor | None) -> Support:
    if lack := engine.lacks(config):
        return Support(Level.UNSUPPORTED, f"has no {lack}")
    return engine.support(model, vendor, bool(config.trust_remote_code)) if engine.support else Support()


def _verdict(engine: Engine, config: ServerConfig, model: ModelInfo, vendor: Vendor | None) -> str:
    return f"{engine.title} {engine.version} {_support(engine, config, model, vendor).reason}"


def _because(engine: Engine, reason: str) -> str:
    return f"The engine is {engine.title}, because {reason}."


def able_engines(model: ModelInfo) -> list[Engine]:
    """The engines that do the model's task and read its kind of weights."""
    return [engine for engine in ENGINES.values() if model.job in engine.jobs and model.weights in engine.weights]


def _kind(model: ModelInfo) -> str:
    return f"{model.task} from {_WEIGHTS[model.weights]}" if model.weights in _WEIGHTS else model.task


def _refuse_unservable(engine: Engine, model: ModelInfo) -> None:
    able = able_engines(model)
    if engine in able:
        return
    what = model.task if model.job not in engine.jobs else _WEIGHTS.get(model.weights, f"{model.weights} weights")
    remedy = f"Use --engine {' or '.join(other.name for other in able)}" if able else "Use safetensors weights"
    if model.job in engine.jobs:
        remedy += f", or give it {' or '.join(engine.weights)} weights"
    raise InputError(f"{model.name}: {engine.title} cannot serve {what}. {remedy}.")


def _engine_of_image(image: str) -> Engine | None:
    """The engine that an image's name mentions. The repository wins, since TGI has a tag that ends in -trtllm."""
    path = re.sub(r"^[^/]*[.:][^/]*/", "", image.lower().partition("@")[0])
    repository, _, tag = path.partition(":")
    for part in (*reversed(repository.split("/")), tag):
        for engine in ENGINES.values():
            if any(re.search(rf"(?<![a-z]){re.escape(name)}(?![a-z])", part) for name in engine.image_names):
                return engine
    return None


def _asks_for_container(config: ServerConfig, host: Host) -> bool:
    return asks_for_image(config) or bool(host.environ.get("DOCKER_HOST"))


def _installed(engine: Engine, host: Host) -> bool:
    return host.assumed or shutil.which(engine.program[0], path=host.environ.get("PATH", "")) is not None


def _missing_program(engine: Engine) -> Notice:
    return Notice("missing_program", f"{engine.program[0]} is not on PATH. Install it, or use runtime docker.")


def _fallback(reason: str, usual: Engine) -> EngineChoice:
    message = (
        f"{reason}, so the built-in server runs in place of {usual.title}. Its speed says nothing of {usual.title}'s."
    )
    return EngineChoice(_BUILTIN, PROCESS, warnings=(Notice("builtin_fallback", message),))
