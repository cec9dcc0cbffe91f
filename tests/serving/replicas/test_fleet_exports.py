"""Exports hold the replicas and the routing that were measured."""

import subprocess

import pytest
import yaml

from tests.serving.engines.test_deployments import exported, hub, models  # noqa: F401
from tests.support.router import haproxy
from txi_backend.errors import InputError
from txi_backend.serving import router


def accepted(configuration, folder):
    (folder / "haproxy.cfg").write_text(configuration.replace("$$", "$"))
    command = [haproxy(), "-c", "-n", "100", "-f", folder / "haproxy.cfg"]
    return subprocess.run(command, env={"POD_NAMESPACE": "prod"}).returncode == 0


@pytest.mark.parametrize("routing", ["auto", "least-busy"])
def test_compose_has_a_service_for_each_replica_and_publishes_the_router(routing, tmp_path):
    text = exported("compose", "h100:4", engine="vllm", replicas=2, routing=routing, api_key="sesame")
    services = yaml.safe_load(text)["services"]
    front, first, second = (services[name] for name in ("llm", "llm-replica-1", "llm-replica-2"))
    assert [name for name, service in services.items() if "ports" in service] == ["llm"]
    assert all({"healthcheck", "stop_grace_period", "restart"} <= service.keys() for service in services.values())
    asked = [each["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] for each in (first, second)]
    assert asked == [["0", "1"], ["2", "3"]]
    assert second["depends_on"] == {"llm-replica-1": {"condition": "service_healthy"}}, "one of them downloads"
    assert "VLLM_API_KEY" in second["environment"] and "HF_TOKEN" in second["environment"] and "sesame" not in text
    assert (front["image"], front["environment"]) == (router.IMAGE, {})
    assert accepted(front["entrypoint"][4], tmp_path) and ("stick-table" in text) == (routing == "auto")


@pytest.mark.parametrize("replicas", [1, 2])
def test_every_export_of_llamacpp_keeps_its_queue_limit_in_the_router(replicas, tmp_path):
    said = []
    settings = {"engine": "llamacpp", "replicas": replicas, "max_concurrent_requests": 7, "said": said}
    compose = yaml.safe_load(exported("compose", "h100:2", **settings))["services"]["gguf"]
    *_, front, _ = yaml.safe_load_all(exported("kubernetes", "h100:2", **settings))
    for configuration in (compose["entrypoint"][4], front["spec"]["template"]["spec"]["containers"][0]["command"][4]):
        assert "nbsrv,mul(7)" in configuration and accepted(configuration, tmp_path)
    assert "nbsrv,mul(7)" in exported("sbatch", "h100:2", **settings) and "no effect" not in str(said)
    with pytest.raises(InputError, match="--format compose"):
        exported("docker", "h100:2", **settings)


def test_docker_run_cannot_hold_replicas():
    with pytest.raises(InputError, match="--format compose"):
        exported("docker", "h100:2", engine="vllm", replicas=2)


@pytest.mark.parametrize("choice", [{}, {"gpus": 8}, {"gpus": "all"}, {"num_shard": 2}, {"device_ids": [*range(8)]}])
def test_kubernetes_gets_the_router_that_was_measured_and_each_pod_its_share(choice, tmp_path):
    text = exported("kubernetes", "h100:8", engine="vllm", replicas=4, **choice)
    servers, public, front, listing = yaml.safe_load_all(text)
    pods, front_pods = (each["spec"]["template"] for each in (servers, front))
    assert (servers["spec"]["replicas"], front["spec"]["replicas"]) == (4, 1)
    assert pods["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert (public["metadata"]["name"], public["spec"]["selector"]) == ("llm", front_pods["metadata"]["labels"])
    assert (listing["spec"]["clusterIP"], listing["spec"]["selector"]) == ("None", pods["metadata"]["labels"])
    configuration = front_pods["spec"]["containers"][0]["command"][4]
    assert f'"{listing["metadata"]["name"]}.$${{POD_NAMESPACE}}' in configuration and "stick-table" in configuration
    assert accepted(configuration, tmp_path)


def test_a_config_for_kubernetes_gives_each_replica_on_one_host_a_pods_gpus():
    text = exported("compose", "h100:8", engine="vllm", runtime="kubernetes", replicas=3, gpus=2)
    replicas = [service for service in yaml.safe_load(text)["services"].values() if "deploy" in service]
    assert [len(each["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"]) for each in replicas] == [
        2
    ] * 3
