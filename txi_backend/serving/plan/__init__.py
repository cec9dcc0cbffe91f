"""Turns a config, a host and a model into a `Launch`. Planning changes nothing, and refuses what cannot work."""

from dataclasses import replace
from pathlib import PurePosixPath

from txi_backend.config.deployed import with_chosen
from txi_backend.config.server import ServerConfig
from txi_backend.core.types import Demand, Notice
from txi_backend.errors import InputError
from txi_backend.serving.engines.base import Draft
from txi_backend.serving.facts import Host, ModelInfo
from txi_backend.serving.launch import DOWNLOADS, Launch, Mount
from txi_backend.serving.models.budget import with_flags
from txi_backend.serving.models.fit import context_length, estimate, room_for_context
from txi_backend.serving.mounts import ModelMounts, with_volumes
from txi_backend.serving.plan import advice, command, gpus, replicas
from txi_backend.serving.plan.choice import choose_engine, choose_image
from txi_backend.serving.plan.needs import settings_for
from txi_backend.serving.plan.network import check_connections, published
from txi_backend.serving.runtimes.offhost.transfer import ROOT, VOLUMES, relocated


def plan(
    config: ServerConfig, host: Host, model: ModelInfo, demand: Demand | None = None, *, portable: bool = False
) -> Launch:
    """Plan the launch. `demand` is the load that a benchmark will send, or None for a plain endpoint.

    A `portable` launch is for `txi export`: it runs without txi, so the server itself downloads a Hub model.
    """
    each = replicas.demand_of_one(demand, config.replicas)
    choice = choose_engine(command.with_model_kwargs(config), host, model)
    limit = replicas.router_limit(config, choice.engine.name)
    if config.replicas_on_host == 1 and not limit:
        return replicas.without_router(_plan_server(config, host, model, each, portable), config)
    of_each = config.model_copy(update={"max_concurrent_requests": None}) if limit else config
    shares = replicas.divide(config, host, choice.runtime, portable)
    members = [_plan_server(of_each, host, model, each, portable, share) for share in shares]
    return replicas.with_router(members, config, host, choice.runtime)


def _plan_server(
    config: ServerConfig,
    host: Host,
    model: ModelInfo,
    demand: Demand | None,
    portable: bool,
    share: replicas.Share | None = None,
) -> Launch:
    """Plan a server without a router, or the one behind it that has this share of the host."""
    # 1. Choose the engine and the runtime, then the GPUs, then an image that suits those GPUs.
    config = command.with_model_kwargs(config)
    choice = choose_engine(config, host, model)
    if config.engine != "auto":
        gpus.refuse_shards(config, choice.engine)
    placement = share.placement if share else gpus.place(config, host, choice.runtime, portable)
    config = gpus.with_layout(config, placement)
    hardware = gpus.hardware_of(host, placement)
    generic = replace(hardware, gpu_archs=frozenset()) if host.has_generic_images else hardware
    choice = choose_image(choice, config, model, generic)
    if choice.image and not config.image and choice.image != choice.engine.image(hardware):
        hardware = generic  # The engine must describe the image that it gets.
    engine, runtime = choice.engine, choice.runtime
    gpus.refuse_shards(config, engine)
    shards = gpus.count_shards(config, engine, placement)
    resolved = config.model_copy(update={"engine": engine.name, "num_shard": shards})

    # 2. The engine writes its flags and variables into a draft, and takes each setting that it honours.
    address, port = published(config)
    own = share or replicas.whole_host(config, host, runtime, engine.port, placement)
    cache = (host.local_cache or host.cache) / "engines" / engine.name
    seen, transfers = (model, ()) if runtime.shares_files or portable else relocated(model)
    here = ModelMounts(model, runtime.uses_image, host.cache, portable)
    user_flags = command.flag_values(config.engine_args, engine)
    memory = host.memory_bytes if runtime.shares_files and not placement.vendor else None
    memory = memory and memory // config.replicas
    room = room_for_context(estimate(resolved, engine.memory, model, placement, None, user_flags), memory)

    def described(config: ServerConfig, demand: Demand | None, room: int | None) -> Draft:
        draft = Draft(
            title=engine.title,
            settings=command.given_settings(config, model),
            # On another machine the volumes are mounted whole, so paths are the same inside the container.
            checkpoint=ModelMounts(seen, False, ROOT) if transfers else replace(here, mounts=[]),
            hardware=hardware,
            shards=shards,
            demand=demand,
            gpus=placement.gpus,
            room_tokens=room,
            in_container=runtime.uses_image,
            own_network=runtime.own_network and not share,
            address=own.address,
            port=own.port,
            spare_port=own.spare_port,
            cache=PurePosixPath(engine.cache_target if runtime.uses_image else cache),
            user_flags=command.flag_values(config.engine_args, engine),
            user_env=command.variable_values(config.environment, host.environ),
            pinned=runtime.uses_image and (not config.image or (portable and config.image == engine.image(hardware))),
            env={**command.OFFLINE, **(placement.container_env if runtime.own_devices else placement.process_env)},
            notes=list(choice.notes),
            warnings=[*choice.warnings, *model.warnings, *placement.warnings],
        )
        gpus.explain(config, runtime, placement, draft)
        check_connections(config, runtime, engine, draft)
        engine.describe(draft)
        return draft

    draft = described(resolved, demand, room)
    deployed = described(resolved, demand and replace(demand, measures=False), room)
    sized = settings_for(deployed, lambda chosen: described(with_chosen(resolved, chosen), None, None))
    if any(map(here.is_downloaded, model.parts)):
        del draft.env["HF_HUB_OFFLINE"]
        draft.env |= dict.fromkeys(("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), f"{draft.cache}/hub")
    args = command.command_line(draft, engine, config.engine_args)
    secret_env = command.forward_variables(config.environment, host.environ, engine, draft)
    if engine.key_variable and (key := draft.take("api_key")):
        secret_env[engine.key_variable] = key

    # 3. The runtime takes its own settings. Any setting that is left over is refused or warned about.
    mounts: tuple[Mount, ...] = ()
    shm_size = memory_limit = None
    if runtime.uses_image:
        source = DOWNLOADS if portable else f"txi-engine-{engine.name}" if transfers else str(cache)
        ours = [*(VOLUMES if transfers else draft.checkpoint.mounts), Mount(source, engine.cache_target, False)]
        mounts = with_volumes(ours, draft.take("volumes") or {})
    if runtime.limits_memory:
        shm_size, memory_limit = draft.take("shm_size") or engine.shm_size, draft.take("memory_limit")
    draft.take(runtime.name)  # The runtime reads its own section of the config.
    command.settle_leftovers(draft)

    # 4. Check that the model fits in memory.
    fit = estimate(resolved, engine.memory, model, placement, demand, {**draft.flags, **draft.user_flags})
    if choice.refusal:
        raise InputError(f"{choice.refusal} Also: {fit.refusal}" if fit.refusal else choice.refusal)
    if fit.shorter_context and config.check_fit:
        shorter = config.model_copy(update={"max_total_tokens": fit.shorter_context})
        launch = _plan_server(shorter, host, model, demand, portable, share)
        note = f"max_total_tokens is {fit.shorter_context}, the longest that fits. The model's whole context does not."
        sized = {**launch.sized, "max_total_tokens": fit.shorter_context}
        return replace(launch, notes=(*launch.notes, note), sized=sized)
    if fit.refusal and config.check_fit:
        raise InputError(fit.refusal)
    if fit.refusal:
        draft.warnings.append(Notice("may_not_fit", fit.refusal))
    if shards > 1 and shards == placement.count:
        tokens, at_once = draft.request_tokens or advice.USUAL_TOKENS, draft.concurrency or 1
        if each := advice.gpus_per_replica(resolved, engine, model, placement, tokens, at_once):
            draft.notes.append(advice.replica_note(config, each, placement))

    # 5. Freeze the draft. The runtime then refuses what it cannot do, and adds what only it needs.
    limit = with_flags(config, user_flags)[0].max_total_tokens
    lengths = (limit, context_length(model), draft.longest_request)
    entrypoint = draft.entrypoint or engine.entrypoint
    launch = Launch(
        engine=engine.name,
        runtime=runtime.name,
        model=model,
        dialect=engine.jobs[model.job],
        image=choice.image,
        program=entrypoint if runtime.uses_image and (entrypoint or runtime.runs_entrypoint) else engine.program,
        args=args,
        wrapper=draft.wrapper,
        drain_s=draft.drain_s,
        port=draft.port,
        publish_host=address,
        publish_port=port,
        health_path=draft.health_path,
        env=draft.env,
        secret_env=secret_env,
        unset_env=() if runtime.uses_image else command.not_inherited(host.environ, engine),
        api_key=config.api_key or None,
        mounts=mounts,
        folders=() if transfers or portable else (cache,),
        overlay=draft.checkpoint.overlay,
        placement=placement,
        shm_size=shm_size,
        memory_limit=memory_limit,
        transfers=transfers,
        replicas=config.replicas,
        runtime_config=getattr(config, runtime.name, None),
        tokens_per_s_bound=fit.tokens_per_s_bound,
        sized=sized,
        context_tokens=min(filter(None, lengths), default=None),
        notes=(*draft.notes, *draft.reasons.values(), *fit.lines),
        warnings=tuple(dict.fromkeys((*draft.warnings, *fit.warnings))),
    )
    return runtime.load().adapt(launch, config, host)
