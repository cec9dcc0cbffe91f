import pytest

from tests.support.hosts import GIB, amd_gpu, inventory, nvidia_gpu
from txi_backend.config.server import ServerConfig
from txi_backend.errors import InputError, LaunchError
from txi_backend.serving.devices.selection import select, spelled_out
from txi_backend.serving.facts import Inventory
from txi_backend.serving.runtimes import traits_of

FOUR = inventory(nvidia=4)
BUSY = {"used_bytes": 56 * GIB, "holders": ("pid 7 (trainer)",)}


def place(found, claimed=(), **settings):
    config, taken = ServerConfig(model="m", **settings), frozenset(gpu.key for gpu in claimed)
    return select(config, found, taken, own_devices=traits_of(config.runtime).own_devices)


def indices(placement):
    return [gpu.index for gpu in placement.gpus]


def codes(placement):
    return [warning.code for warning in placement.warnings]


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0]),
        ({"device": "cuda"}, [0]),
        ({"sharded": True}, [0, 1]),
        ({"num_shard": 2, "pipeline_parallel": 2}, [0, 1, 2, 3]),
        ({"device_ids": 0}, [0]),
        ({"device_ids": [3, 1]}, [3, 1]),
        ({"gpus": "all"}, [0, 1, 2, 3]),
        ({"gpus": 1}, [0]),
        ({"gpus": "1"}, [1]),
        ({"gpus": "0"}, [0]),
        ({"gpus": "1, 2"}, [1, 2]),
        ({"gpus": "device=2"}, [2]),
        ({"gpus": '"device=2,3"'}, [2, 3]),
        ({"gpus": "'count=2'"}, [0, 1]),
        ({"gpus": 2, "device_ids": "2,3"}, [2, 3]),
        ({"gpus": "all", "device_ids": "0,1,2,3"}, [0, 1, 2, 3]),
    ],
)
def test_w10_each_spelling_takes_the_gpus_it_means(vendor, settings, expected):
    placement = place(inventory(**{vendor: 4}), **settings)
    assert (placement.vendor, indices(placement), placement.count) == (vendor, expected, len(expected))
    assert placement.warnings == ()
    if vendor == "nvidia":
        assert placement.request_ids == tuple(nvidia_gpu(index).uuid for index in expected)
    else:
        assert placement.devices == ("/dev/kfd", *(amd_gpu(index).render_node for index in expected))


@pytest.mark.parametrize(
    ("found", "settings"),
    [(FOUR, {"gpus": 0}), (FOUR, {"gpus": "count=0"}), (FOUR, {"device": "cpu"}), (Inventory(), {})],
)
def test_a_cpu_process_sees_no_gpu(found, settings):
    placement = place(found, **settings)
    assert (placement.vendor, placement.count, placement.request_ids, placement.warnings) == (None, 0, (), ())
    assert placement.process_env == {f"{name}_VISIBLE_DEVICES": "" for name in ("CUDA", "HIP", "ROCR")}


@pytest.mark.parametrize(
    ("found", "settings", "message"),
    [
        (Inventory(), {"gpus": "all"}, "no GPU was found"),
        (Inventory(), {"device": "cuda"}, "no GPU was found"),
        (Inventory(), {"device_ids": 0}, "no GPU was found"),
        (Inventory(), {"num_shard": 2}, "more shards than GPUs"),
        (FOUR, {"device": "rocm"}, "no AMD GPU"),
        (FOUR, {"device_ids": 4}, r"(?s)no GPU 4.*PCI 0000:13:00.0"),
        (FOUR, {"device_ids": "GPU-0"}, "fits several"),
        (FOUR, {"device_ids": "1,GPU-01"}, "twice"),
        (FOUR, {"gpus": 5}, "is a count"),
        (FOUR, {"gpus": "0;1"}, "cannot be read"),
        (FOUR, {"gpus": ""}, "cannot be read"),
        (FOUR, {"device_ids": -1}, "cannot be read"),
        (FOUR, {"gpus": 0, "device": "cuda"}, "--device-ids 0"),
        (FOUR, {"num_shard": 8}, "need 8, and the server would have 4"),
        (FOUR, {"device_ids": "0,1", "num_shard": 2, "pipeline_parallel": 2}, "need 4, and the server would have 2"),
        (FOUR, {"gpus": 1, "sharded": True}, "more shards than GPUs"),
        (FOUR, {"devices": ["nvidia.com/gpu=0"]}, "HOST_PATH"),
        (FOUR, {"devices": ["/dev/kfd"], "device": "cpu"}, "drop one"),
        (FOUR, {"devices": ["/dev/kfd", "/dev/dri"], "runtime": "process"}, "names no GPU"),
    ],
)
def test_what_cannot_be_had_is_refused(found, settings, message):
    with pytest.raises(InputError, match=message):
        place(found, **settings)


def test_busy_and_claimed_gpus_are_passed_over_and_unknown_is_idle():
    gpus = (nvidia_gpu(0, **BUSY), nvidia_gpu(1), nvidia_gpu(2, used_bytes=None), nvidia_gpu(3, used_bytes=GIB // 2))
    for settings in ({"num_shard": 2}, {"gpus": 2}):
        placement = place(Inventory(gpus), [gpus[1]], **settings)
        assert (indices(placement), placement.warnings) == ([2, 3], ())


def test_with_none_idle_the_error_shows_who_holds_them():
    gpus = (nvidia_gpu(0, **BUSY), nvidia_gpu(1))
    with pytest.raises(LaunchError, match=r"(?s)No GPU is idle.*0000:10:00.0.*56.0 GiB.*trainer.*another txi launch"):
        place(Inventory(gpus), [gpus[1]])


@pytest.mark.parametrize("settings", [{"device_ids": 0}, {"gpus": 1}, {"gpus": "all"}])
@pytest.mark.parametrize(("gpu", "claimed"), [(amd_gpu(**BUSY), []), (amd_gpu(), [amd_gpu()])])
def test_l6_a_busy_gpu_that_was_asked_for_warns_or_fails_on_request(settings, gpu, claimed):
    assert codes(place(Inventory((gpu,)), claimed, **settings)) == ["gpu_busy"]
    with pytest.raises(LaunchError, match="busy_gpu"):
        place(Inventory((gpu,)), claimed, busy_gpu="error", **settings)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"gpus": "2"}, [2]),
        ({"gpus": 2}, [0, 1]),
        ({"gpus": 0}, []),
        ({"devices": ["/dev/kfd", "/dev/dri/renderD152"]}, [3]),
        ({"devices": ["/dev/kfd", "/dev/dri/"]}, [0, 1, 2, 3]),
    ],
)
def test_gpus_and_devices_win_over_device_ids_and_say_so(settings, expected):
    placement = place(inventory(amd=4), device_ids="1", **settings)
    assert (indices(placement), codes(placement)) == (expected, ["ignored_setting"])


def test_explicit_devices_pass_as_given_and_kfd_means_amd():
    devices = ["/dev/null:/dev/kfd", "/dev/zero:/dev/dri/renderD136:rw"]
    unknown, known = place(FOUR, devices=devices), place(inventory(nvidia=1, amd=2), devices=devices, device_ids=1)
    assert (unknown.vendor, unknown.devices, unknown.count, unknown.gpus) == ("amd", tuple(devices), 1, ())
    assert (known.devices, known.gpus, known.groups, known.warnings) == (tuple(devices), (amd_gpu(1),), ("109",), ())
    assert place(Inventory(), devices=devices[:1]).devices == tuple(devices[:1])


def test_half_of_what_rocm_needs_is_completed():
    for settings in ({"devices": ["/dev/kfd"], "device_ids": 1}, {"devices": ["/dev/dri/renderD136"]}):
        assert sorted(place(inventory(amd=2), **settings).devices) == ["/dev/dri/renderD136", "/dev/kfd"]


def test_other_devices_come_along_without_deciding_anything():
    placement = place(FOUR, devices=["/dev/infiniband"], device_ids=2)
    assert (indices(placement), placement.devices, placement.warnings) == ([2], ("/dev/infiniband",), ())
    assert place(Inventory(), devices=["/dev/fuse"]).devices == ("/dev/fuse",)


def test_a_server_on_a_host_with_both_vendors_gets_one():
    both = inventory(nvidia=1, amd=2)
    assert place(both).vendor == place(both, device_ids=0).vendor == "nvidia"
    assert codes(place(both, gpus="all")) == ["gpu_unused"]
    for settings in ({"device": "rocm"}, {"num_shard": 2}, {"gpus": 2}, {"device_ids": amd_gpu(1).uuid}):
        assert place(both, **settings).vendor == "amd"
    placement = place(both, [nvidia_gpu(0)], device="cuda")
    assert placement.process_env == {"HIP_VISIBLE_DEVICES": "0", "CUDA_VISIBLE_DEVICES": ""}
    with pytest.raises(InputError, match="one vendor"):
        place(both, device_ids=f"0,{amd_gpu(1).uuid}")


def test_an_integrated_gpu_does_not_cover_for_a_broken_driver():
    found = Inventory((amd_gpu(integrated=True),), problems=("Reboot.",))
    for settings in ({}, {"device": "cuda"}, {"gpus": "all"}, {"device_ids": 0}):
        with pytest.raises(LaunchError, match="Reboot"):
            place(found, **settings)
    assert place(found, device="rocm").vendor == "amd"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (None, 0, (), ())),
        ({"device": "cuda", "num_shard": 4}, ("nvidia", 4, (), ())),
        ({"gpus": "all"}, ("nvidia", 1, ("all",), ())),
        ({"gpus": "all", "num_shard": 2}, ("nvidia", 2, ("all",), ())),
        ({"gpus": 2}, ("nvidia", 2, (), ())),
        ({"device_ids": "2,0:1"}, ("nvidia", 2, ("2", "0:1"), ())),
        ({"device": "rocm", "gpus": 2, "runtime": "kubernetes"}, ("amd", 2, (), ())),
        ({"device": "rocm", "device_ids": "3"}, ("amd", 1, (), ("/dev/kfd", "/dev/dri"))),
        ({"devices": ["/dev/kfd", "/dev/dri/renderD129"]}, ("amd", 1, (), ("/dev/kfd", "/dev/dri/renderD129"))),
    ],
)
def test_for_an_unseen_host_the_settings_alone_decide(settings, expected):
    config = ServerConfig(model="m", **settings)
    placement = spelled_out(config, scheduled=traits_of(config.runtime).scheduled)
    assert (placement.vendor, placement.count, placement.request_ids, placement.devices) == expected


def test_an_unseen_amd_host_chooses_by_hip_index_and_shards_are_still_counted():
    assert spelled_out(ServerConfig(model="m", device="rocm", device_ids="3,1")).container_env == {
        "HIP_VISIBLE_DEVICES": "3,1"
    }
    with pytest.raises(InputError, match="more shards than GPUs"):
        spelled_out(ServerConfig(model="m", gpus=1, num_shard=2))
