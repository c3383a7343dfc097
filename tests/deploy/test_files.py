"""The deployment files agree with the gateway that they run, and keep the agent from what it must not reach."""

import json

import pytest

from gateway import __version__
from gateway.config.config import is_loopback
from gateway.config.fields import OPERATOR_TOKEN_VARIABLE
from gateway.config.load import load_file
from gateway.times import SECOND, parse_duration
from tests.deploy.files import CLOSING_SECONDS, DEPLOY, VOLUME, by_kind, gateway_config, read_yaml

EACH_COMPOSE = pytest.mark.parametrize("name", sorted(folder.name for folder in (DEPLOY / "compose").iterdir()))


def compose(name):
    """The services, and the gateway's configuration as it loads with only the variables that its service gets."""
    services = read_yaml((DEPLOY / "compose" / name / "compose.yaml").read_text())["services"]
    environment = {variable: variable for variable in services["onceward"]["environment"]}
    return services, load_file(DEPLOY / "compose" / name / "onceward.yaml", environment=environment)


@EACH_COMPOSE
def test_compose_lets_the_agent_reach_only_the_gateway(name):
    services, config = compose(name)
    near = {other for other, it in services.items() if set(it["networks"]) & set(services["agent"]["networks"])}
    assert near == {"agent", "onceward"}
    assert not any("ports" in service for service in services.values())
    assert config.has_agents and not config.allow_anonymous


@EACH_COMPOSE
def test_compose_lets_writes_finish_before_it_kills(name):
    services, config = compose(name)
    assert parse_duration(services["onceward"]["stop_grace_period"]) >= config.stop_grace + CLOSING_SECONDS * SECOND


def test_compose_sidecar_keeps_its_ledger_on_a_named_volume():
    services, config = compose("sidecar")
    assert config.ledger.startswith(f"sqlite:///{VOLUME}/")
    assert f"ledger:{VOLUME}" in services["onceward"]["volumes"]


def test_compose_replicas_share_a_ledger_and_an_operator():
    services, config = compose("replicas")
    assert config.ledger.startswith("postgresql://")
    assert OPERATOR_TOKEN_VARIABLE in services["onceward"]["environment"]


@pytest.fixture
def sidecar(tmp_path):
    objects = by_kind((DEPLOY / "kubernetes/sidecar.yaml").read_text())
    deployment = objects["Deployment"]["spec"]
    pod = deployment["template"]["spec"]
    (gateway,) = pod["initContainers"]
    environment = {variable["name"]: "from-the-secret" for variable in gateway["env"]}
    return deployment, pod, gateway, gateway_config(objects["ConfigMap"], tmp_path, environment)


def test_kubernetes_sidecar_is_one_pod_with_a_ledger_that_outlives_it(sidecar):
    deployment, pod, gateway, config = sidecar
    assert (deployment["replicas"], deployment["strategy"]["type"]) == (1, "Recreate")
    assert gateway["restartPolicy"] == "Always"
    assert config.ledger.startswith(f"sqlite:///{VOLUME}/")
    (mount,) = [mount["name"] for mount in gateway["volumeMounts"] if mount["mountPath"] == VOLUME]
    assert any(volume["name"] == mount and "persistentVolumeClaim" in volume for volume in pod["volumes"])
    assert pod["terminationGracePeriodSeconds"] >= config.stop_grace / SECOND + CLOSING_SECONDS


def test_kubernetes_sidecar_alone_has_the_upstreams_credential(sidecar):
    _, pod, _, config = sidecar
    (agent,) = pod["containers"]
    assert config.upstreams["tools"].server.headers == {"authorization": "Bearer from-the-secret"}
    assert is_loopback(config.listen.host)
    assert not agent.keys() & {"volumeMounts", "envFrom"}
    assert not any("valueFrom" in variable for variable in agent["env"])
    assert pod["automountServiceAccountToken"] is pod["shareProcessNamespace"] is False


def test_image_tags_name_this_version(sidecar):
    _, _, gateway, _ = sidecar
    assert gateway["image"] == f"onceward:{__version__}"
    assert read_yaml((DEPLOY / "helm/onceward/Chart.yaml").read_text())["appVersion"] == __version__


def test_example_values_hold_a_config_that_loads(tmp_path):
    values = read_yaml((DEPLOY / "helm/example-values.yaml").read_text())
    config = gateway_config({"data": {"onceward.yaml": json.dumps(values["config"])}}, tmp_path, {"BOT_TOKEN": "bot"})
    assert config.has_agents
