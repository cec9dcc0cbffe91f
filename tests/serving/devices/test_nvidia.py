"""Through the real binding and the stand-in library."""

import pytest

from tests.support import nvml
from tests.support.hosts import GIB, nvidia_gpu, rocm_host, write
from txi_backend.config.server import ServerConfig
from txi_backend.errors import InputError, LaunchError
from txi_backend.serving.devices.discovery import discover
from txi_backend.serving.devices.nvidia import ask
from txi_backend.serving.devices.selection import gpu_json, select
from txi_backend.serving.facts import Inventory

UUID = [nvidia_gpu(index).uuid for index in range(4)]
CARD = {"sys/bus/pci/devices/0000:10:00.0/vendor": "0x10de", "sys/bus/pci/devices/0000:10:00.0/class": "0x030200"}


@pytest.fixture
def look(tmp_path):
    def look(cards=1, environ=None, **options):
        return nvml.call(nvml.nvidia_host(tmp_path / "nvml", cards, **options), discover, tmp_path, environ or {})

    return look


def place(found, **settings):
    return select(ServerConfig(model="m", **settings), found)


def test_gpus_are_listed_with_their_holders_and_what_is_unsupported_is_none(look, tmp_path):
    write(tmp_path, {"proc/4242/comm": "trainer"})
    busy = {"memory": f"{56 * GIB} of {80 * GIB}", "process": f"4242 {56 * GIB}"}
    found = look([busy, {"memory": None}])
    assert gpu_json(found.gpus[0]) == gpu_json(nvidia_gpu(0))
    assert found.gpus[0].holders == ("pid 4242 (trainer) with 56.0 GiB",)
    assert (found.gpus[1].memory_bytes, found.gpus[1].used_bytes) == (None, None)
    assert place(found).request_ids == (UUID[1],)


def test_gpus_know_which_others_nvlink_joins_them_to_and_their_socket(look, tmp_path):
    write(tmp_path, {"sys/bus/pci/devices/0000:10:00.0/numa_node": 1, "sys/bus/pci/devices/0000:11:00.0/numa_node": -1})
    found = look([{"nvlink": "a"}, {"nvlink": "b"}, {"nvlink": "a"}, {"nvlink": "b"}, {}])
    assert [gpu.link_group for gpu in found.gpus] == [0, 1, 0, 1, 4]
    assert [gpu.numa_node for gpu in found.gpus[:2]] == [1, None]


def test_l7_the_hosts_mask_selects_once_and_is_not_forwarded(look):
    found = look(4, {"CUDA_VISIBLE_DEVICES": f"2,{UUID[0][:8]},9,1"})
    assert [(gpu.index, gpu.uuid) for gpu in found.gpus] == [(0, UUID[2]), (1, UUID[0])]
    placement = place(found, device_ids=0)
    assert (placement.request_ids, placement.container_env) == ((UUID[2],), {})
    assert placement.process_env["CUDA_VISIBLE_DEVICES"] == UUID[2]
    assert place(found, gpus="all").request_ids == (UUID[2], UUID[0])


def test_under_slurm_gpu_0_is_the_jobs_gpu_and_not_the_machines_first(look):
    found = look([{"uuid": nvml.NO_PERMISSION}, {}], {"CUDA_VISIBLE_DEVICES": "0", "SLURM_JOB_GPUS": "1"})
    assert place(found, device_ids="0").request_ids == place(found, gpus=1).request_ids == (UUID[1],)
    assert found.problems == ()


def test_mig_instances_stand_for_their_card_without_shifting_the_others(look):
    found = look([nvml.mig_card("MIG-aa", "MIG-bb"), {}])
    assert [gpu.memory_bytes // GIB for gpu in found.gpus] == [10, 10, 80]
    assert place(found, device_ids="0:1").request_ids == place(found, gpus="MIG-b").request_ids == ("MIG-bb",)
    assert place(found, device_ids="1").request_ids == (UUID[1],)
    assert [warning.code for warning in place(found, gpus="all").warnings] == ["gpu_mig"]
    with pytest.raises(InputError, match=r"(?s)several.*GPU 0:0.*GPU 0:1"):
        place(found, device_ids="0")
    with pytest.raises(InputError, match="more shards than GPUs"):
        place(found, num_shard=2)


@pytest.mark.parametrize(
    ("host", "remedy"),
    [
        ({"init": nvml.VERSION_MISMATCH}, "reboot"),
        ({"init": nvml.DRIVER_NOT_LOADED}, "reinstall the driver"),
        ({"cards": [{"uuid": nvml.NO_PERMISSION}]}, "access to /dev/nvidia"),
        ({"cards": [{"uuid": nvml.GPU_IS_LOST}]}, "kernel log"),
        ({"cards": [nvml.mig_card()]}, "nvidia-smi mig"),
    ],
)
def test_a_gpu_that_cannot_be_used_does_not_become_a_cpu_run(look, tmp_path, host, remedy):
    write(tmp_path, CARD)
    found = look(**host)
    for settings in ({}, {"gpus": "all"}, {"device": "cuda"}):
        with pytest.raises(LaunchError, match=remedy):
            place(found, **settings)
    assert place(found, device="cpu").vendor is None


def test_the_library_alone_is_no_gpu(look):
    assert look(init=nvml.DRIVER_NOT_LOADED) == Inventory()


def test_a_lost_gpu_keeps_its_number(look):
    found = look([{"uuid": nvml.GPU_IS_LOST}, {}])
    assert [gpu.index for gpu in found.gpus] == [1]
    assert "GPU 0 does not answer" in place(found).warnings[0].message


def test_both_vendors_are_found_whatever_the_root(look, tmp_path):
    rocm_host(tmp_path, 2)
    assert [(gpu.vendor, gpu.index) for gpu in look().gpus] == [("nvidia", 0), ("amd", 0), ("amd", 1)]


def test_the_drivers_cuda_version_is_read(look, tmp_path):
    assert look().gpus[0].driver_cuda is None
    write(tmp_path / "nvml", {"cuda": 12080})
    assert look().gpus[0].driver_cuda == (12, 8)


def test_a_gpu_whose_memory_is_a_numa_node_counts_only_what_processes_hold(look, tmp_path):
    cached = {"memory": f"{30 * GIB} of {96 * GIB}", "numa_node": 1}
    cards = [cached | {"process": f"4242 {8 * GIB}"}, cached]
    found = look(cards)
    assert [gpu.used_bytes for gpu in found.gpus] == [8 * GIB, 0]
    assert place(found).request_ids == (UUID[1],)
    rows = nvml.call(nvml.nvidia_host(tmp_path / "nvml", cards), nvml.read_once, tmp_path)
    assert [row["memory_bytes"] for row in rows] == [8 * GIB, 0]


def test_readings_use_the_newer_queries_but_a_plan_counts_the_drivers_reserve(look, tmp_path):
    card = {"memory": f"{3 * GIB} of {80 * GIB}", "memory_v2": f"{2 * GIB} of {80 * GIB}", "temperature_v": 55}
    [row] = nvml.call(nvml.nvidia_host(tmp_path / "nvml", [card]), nvml.read_once, tmp_path)
    assert (row["memory_bytes"], row["temperature_c"]) == (2 * GIB, 55)
    assert look([card]).gpus[0].used_bytes == 3 * GIB


def test_a_call_that_the_binding_has_dropped_gives_none():
    assert ask("nvmlDeviceGetWhatWasRemoved") is None


def test_readings_are_in_plain_units_and_a_mig_cards_power_counts_once(tmp_path):
    working = {"memory": f"{GIB} of {80 * GIB}", "use": 93, "power": 412_500, "temperature": 61, "energy": 9_500}
    cards = [working, {"power": None, "energy": None}, nvml.mig_card("MIG-aa", "MIG-bb")]
    first, old, mig = nvml.call(nvml.nvidia_host(tmp_path / "nvml", cards), nvml.read_once, tmp_path)
    assert first == {
        "id": "0000:10:00.0",
        "memory_bytes": GIB,
        "use_percent": 93,
        "power_w": 412.5,
        "temperature_c": 61,
        "energy_j": 9.5,
    }
    assert (old["power_w"], old["energy_j"], old["temperature_c"]) == (None, None, 30)
    assert (mig["memory_bytes"], mig["use_percent"], mig["power_w"]) == (GIB // 2, None, 70)
