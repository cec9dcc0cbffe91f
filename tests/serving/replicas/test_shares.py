"""How GPUs, cores and ports are divided among replicas."""

from dataclasses import replace

import pytest

from tests.serving.engines.cases import DOCKER, EMBEDDER, GGUF, LLAMA, LLM, codes, host, model, planned, value
from tests.support import txi
from tests.support.hosts import inventory, rocm_host, write
from tests.support.models import model_folder
from txi_backend.core.types import Demand
from txi_backend.errors import InputError, LaunchError
from txi_backend.serving import router
from txi_backend.serving.devices.cores import usable_cores
from txi_backend.serving.devices.discovery import discover
from txi_backend.serving.facts import Inventory
from txi_backend.serving.plan.render import plan_json, plan_text

EIGHT = host(*["9.0"] * 8)
REMOTE = host(daemon=replace(DOCKER, remote=True))


def numbers(launch):
    return [[gpu.index for gpu in member.placement.gpus] for member in launch.members]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"replicas": 3}, [[0], [1], [2]]),
        ({"replicas": 4, "gpus": 8}, [[0, 1], [2, 3], [4, 5], [6, 7]]),
        ({"replicas": 2, "gpus": "all"}, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ({"replicas": 2, "num_shard": 2}, [[0, 1], [2, 3]]),
        ({"replicas": 2, "engine_args": {"tensor_parallel_size": 2}}, [[0, 1], [2, 3]]),
        ({"replicas": 2, "device_ids": "7,3"}, [[3], [7]]),
    ],
)
@pytest.mark.parametrize("runtime", ["docker", "process", "apptainer"])
def test_each_replica_has_its_own_gpus_and_ports(settings, expected, runtime):
    launch = planned(EIGHT, engine="vllm", runtime=runtime, **settings)
    assert numbers(launch) == expected and launch.gpu_count == len(launch.gpus) == sum(map(len, expected))
    for member, own in zip(launch.members, expected, strict=True):
        ids = ",".join(member.placement.request_ids) if runtime == "docker" else member.env["CUDA_VISIBLE_DEVICES"]
        assert ids == ",".join(f"GPU-{index}" for index in own)
        assert int(value(member, "--tensor-parallel-size") or 1) == len(own)
    assert len({launch.front.port, *(value(member, "--port") for member in launch.members)}) == len(expected) + 1


def test_busy_gpus_are_passed_over_and_too_few_idle_ones_are_an_error():
    busy = host(*["9.0"] * 4, used=(0, 2))
    assert numbers(planned(busy, EMBEDDER, replicas=2)) == [[1], [3]]
    with pytest.raises(LaunchError, match="Fewer than 3 GPUs are idle"):
        planned(busy, replicas=3)


@pytest.mark.parametrize(
    ("on", "settings", "problem"),
    [
        (EIGHT, {"replicas": 3, "gpus": 8}, "8 GPUs do not divide among 3 replicas. Choose 6 or 9"),
        (EIGHT, {"replicas": 4, "gpus": 2}, "4 replicas need 4 GPUs"),
        (EIGHT, {"replicas": 8, "num_shard": 2}, "8 replicas need 16 GPUs, 2 each"),
        (EIGHT, {"replicas": 2, "runtime": "process", "router_image": "mine"}, "router_image is set"),
        (REMOTE, {"replicas": 2, "gpus": "all"}, "2 replicas need 2 GPUs|cannot divide all"),
    ],
)
def test_what_cannot_be_divided_is_refused(on, settings, problem):
    with pytest.raises(InputError, match=problem):
        planned(on, engine="vllm", **settings)


def linked(groups, used=(), field="link_group"):
    gpus = inventory(nvidia=len(groups)).gpus
    gpus = [replace(gpu, **{field: groups[gpu.index]}, used_bytes=2**36 * (gpu.index in used)) for gpu in gpus]
    return replace(host(), inventory=Inventory(tuple(gpus)))


@pytest.mark.parametrize(
    ("on", "settings", "expected"),
    [
        (linked([0, 1, 0, 1]), {"gpus": 4}, [[0, 2], [1, 3]]),
        (linked([0, 1, 0, 1]), {"device_ids": "0,1,2,3"}, [[0, 2], [1, 3]]),
        (linked([0, 0, 2, 2, 4, 4], used=[0]), {"gpus": 4}, [[2, 3], [4, 5]]),
        (linked([0, 0, 2, 2, 4, 4]), {"device_ids": "1,2,3,4"}, [[1, 4], [2, 3]]),
        (linked([0, 1, 1, 0], field="numa_node"), {"num_shard": 2}, [[0, 3], [1, 2]]),
    ],
)
def test_shards_are_on_the_best_linked_gpus(on, settings, expected):
    assert numbers(planned(on, engine="vllm", replicas=2, **settings)) == expected


def test_amd_replicas_follow_the_hives_and_see_only_their_own_nodes(tmp_path):
    root = rocm_host(tmp_path, 4)
    for node, hive in enumerate((7, 9, 7, 9), 1):
        with (root / f"sys/class/kfd/kfd/topology/nodes/{node}/properties").open("a") as properties:
            properties.write(f"hive_id {hive}\n")
    on = replace(host(), inventory=discover(root, {}))
    for choice in ({"gpus": 4}, {"devices": ["/dev/kfd", "/dev/dri"]}):
        launch = planned(on, engine="vllm", replicas=2, **choice)
        nodes = [[node[-3:] for node in member.placement.devices] for member in launch.members]
        assert [sorted(each) for each in nodes] == [["128", "144", "kfd"], ["136", "152", "kfd"]]
    launch = planned(on, engine="vllm", replicas=2, gpus=4, runtime="process")
    assert [member.env["HIP_VISIBLE_DEVICES"] for member in launch.members] == ["0,2", "1,3"]


def test_gpus_that_txi_cannot_see_are_divided_by_their_numbers():
    nvidia = planned(REMOTE, engine="vllm", replicas=2, gpus=4)
    assert [member.placement.request_ids for member in nvidia.members] == [("0", "1"), ("2", "3")]
    amd = planned(REMOTE, engine="vllm", replicas=2, device="rocm", device_ids="5,6")
    assert [member.env["HIP_VISIBLE_DEVICES"] for member in amd.members] == ["5", "6"]


def test_on_the_cpu_each_replica_has_whole_cores_and_as_many_threads(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(8)))
    for cpu in range(8):  # The sockets take turns, and each core's second thread comes four CPUs later.
        facts = {"physical_package_id": cpu % 2, "thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}"}
        write(tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology", facts)
    on = replace(host(), cores=usable_cores(tmp_path))
    launch = planned(on, GGUF, replicas=2)
    assert [member.placement.cpus for member in launch.members] == [(0, 2, 4, 6), (1, 3, 5, 7)]
    assert (launch.env["LLAMA_ARG_THREADS"], codes(launch)) == ("2", [])
    crowded = planned(on, GGUF, replicas=5)
    assert (crowded.env["LLAMA_ARG_THREADS"], crowded.placement.cpus, codes(crowded)) == ("1", (), ["cores_shared"])


def test_only_the_router_is_published_and_it_holds_no_secret():
    launch = planned(EIGHT, engine="vllm", runtime="process", replicas=2, host="0.0.0.0", ports=81, api_key="sesame")
    assert (launch.front.publish_host, launch.front.port) == ("0.0.0.0", 81)
    assert [value(member, "--host") for member in launch.members] == ["127.0.0.1"] * 2
    assert [member.secret_env for member in launch.members] == [{"VLLM_API_KEY": "sesame"}] * 2
    assert "sesame" not in f"{vars(launch.front)}{plan_json(launch)}{plan_text(launch)}"


@pytest.mark.parametrize("runtime", ["docker", "process"])
@pytest.mark.parametrize("replicas", [1, 2])
def test_the_router_keeps_the_queue_limit_of_an_engine_that_has_none(runtime, replicas):
    settings = {"runtime": runtime, "replicas": replicas, "max_concurrent_requests": 7}
    launch = planned(EIGHT, GGUF, **settings)
    assert (launch.front.admits, numbers(launch)) == (7, [[0], [1]][:replicas]) and "mul(7)" in launch.front.wrapper[4]
    assert "ignored_setting" not in codes(launch) and launch.port != launch.front.port
    own = planned(EIGHT, LLM, engine="vllm", **settings)
    assert value(own, "--max-num-queued-reqs") == "7" and not (own.front and own.front.admits)


def test_the_plan_shows_the_router_and_each_replicas_share():
    launch = planned(EIGHT, replicas=2)
    assert router.IMAGE in plan_text(launch) and "Replica 2 takes GPU 1" in plan_text(launch)
    assert [member["gpu_ids"] for member in plan_json(launch)["members"]] == [["0"], ["1"]]
    assert planned(EIGHT, replicas=2, router_image="mine:1").front.image == "mine:1"


def test_a_replica_makes_room_for_twice_its_share_of_the_load():
    assert value(planned(EIGHT, GGUF, Demand(64), replicas=8), "--parallel") == "16"


def test_plan_and_fit_say_when_replicas_would_serve_more_than_shards(tmp_path):
    def advice(of=LLM, demand=None, **settings):
        notes = planned(EIGHT, of, demand, engine="vllm", **settings).notes
        return [note.partition("Try ")[2].partition(", or let")[0] for note in notes if "fits well" in note]

    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    large = model(configs={"config.json": LLAMA | sizes | {"num_key_value_heads": 8}})  # 140 GB in 16 bits
    assert advice(gpus=8) == ["--gpus 8 --replicas 8"]
    assert advice(gpus=8, replicas=2, num_shard=4) == ["--gpus 8 --replicas 8, without num_shard 4"]
    assert advice(large, gpus=8) == ["--gpus 8 --replicas 2"]
    assert advice(large, gpus=4) == advice(large, Demand(2000, total_tokens=4000), gpus=8) == advice(gpus=1) == []
    unused = planned(EIGHT, EMBEDDER, gpus=8).warnings
    assert "Use them all with --replicas 8" in unused[0].message

    folder = model_folder(tmp_path / "small", **LLAMA)
    assert "; or 8 replicas" in txi("fit", folder, "--gpu", "h100:8", env={"COLUMNS": "300"}).stdout
    assert "replicas" not in txi("fit", folder, "--gpu", "h100").stdout


def test_on_kubernetes_the_gpus_are_each_pods_and_the_service_routes():
    launch = planned(engine="vllm", runtime="kubernetes", replicas=3, gpus=2, routing="least-busy")
    assert (launch.placement.count, launch.gpu_count, launch.front, codes(launch)) == (2, 6, None, ["ignored_setting"])
