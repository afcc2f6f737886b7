"""Tests the manifests without a cluster: against Kubernetes' schemas, and by running their containers' commands."""

import re
import socket
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import yaml

from preheat.config import Settings
from preheat.config.settings import DEFAULT_MODEL
from preheat.utils.units import parse_duration
from tests.support.chat import ENDLESS, ask, cached, explain, payloads, post, prompt_tokens, user, words
from tests.support.manual import example_under
from tests.support.models import tiny
from tests.support.needs import program
from tests.support.server import FAULTY, Server, wait_until
from tests.support.stores import Valkey

FILES = sorted((Path(__file__).parents[2] / "docker" / "kubernetes").iterdir())
RESOURCES = [resource for path in FILES for resource in yaml.safe_load_all(path.read_text())]
SECRETS = {name: name.lower() for name in re.search(r"for name in (.+?);", example_under("Kubernetes"))[1].split()}
SECRET_NAME = re.search(r"create secret generic (\S+)", example_under("Kubernetes"))[1]
PROBES = ("startupProbe", "readinessProbe", "livenessProbe")


def specs_of(*kinds):
    return {each["metadata"]["name"]: each.get("spec") or each["data"] for each in RESOURCES if each["kind"] in kinds}


WORKLOADS = specs_of("Deployment", "StatefulSet")
SERVICES = specs_of("Service")


def service_links():
    """Returns the variables that the kubelet gives every pod, for each Service that has an address."""
    variables = {}
    for name, service in SERVICES.items():
        if service.get("clusterIP") != "None":
            prefix, [port] = name.upper().replace("-", "_"), service["ports"]
            number, url = port["port"], f"tcp://127.0.0.1:{port['port']}"
            tcp = f"PORT_{number}_TCP"
            values = {
                "SERVICE_HOST": "127.0.0.1",
                "SERVICE_PORT": number,
                f"SERVICE_PORT_{port['name'].upper()}": number,
            }
            values |= {"PORT": url, tcp: url, f"{tcp}_PROTO": "tcp", f"{tcp}_PORT": number, f"{tcp}_ADDR": "127.0.0.1"}
            variables |= {f"{prefix}_{suffix}": str(value) for suffix, value in values.items()}
    return variables


class Pod:
    """This is the one container of a workload's pod, as the kubelet would set it up."""

    def __init__(self, workload):
        self.spec = WORKLOADS[workload]["template"]["spec"]
        [self.container] = self.spec["containers"]
        self.environment = service_links()
        if {"secretRef": {"name": SECRET_NAME}} in self.container.get("envFrom", ()):
            self.environment |= SECRETS
        for variable in self.container["env"]:
            if "value" in variable:
                self.environment[variable["name"]] = self._expanded(variable["value"])
            else:
                reference = variable["valueFrom"]["secretKeyRef"]
                assert reference["name"] == SECRET_NAME
                self.environment[variable["name"]] = SECRETS[reference["key"]]
        self.arguments = list(map(self._expanded, self.container["args"]))

    def _expanded(self, text):
        return re.sub(r"\$\((\w+)\)", lambda found: self.environment[found[1]], text)

    @property
    def config(self):
        """Returns the text of the file that `--config` names, from the ConfigMap that is mounted there."""
        path = Path(self.arguments[self.arguments.index("--config") + 1])
        [mount] = [mount for mount in self.container["volumeMounts"] if mount["mountPath"] == str(path.parent)]
        [volume] = [volume for volume in self.spec["volumes"] if volume["name"] == mount["name"]]
        return specs_of("ConfigMap")[volume["configMap"]["name"]][path.name]

    def passes(self, probe_name, port):
        """Runs one of the probes against a loopback port, which stands in for the container's own."""
        probe = self.container[probe_name]
        action = probe.get("httpGet") or probe["tcpSocket"]
        assert action["port"] == self.container["ports"][0]["name"]
        try:
            if "path" in action:
                return httpx.get(f"http://127.0.0.1:{port}{action['path']}", trust_env=False).is_success
            socket.create_connection(("127.0.0.1", port)).close()
        except (httpx.TransportError, OSError):
            return False
        return True


@pytest.mark.slow
def test_the_manifests_fit_kubernetes_schemas_and_have_no_unknown_field(tmp_path):
    misspelt = tmp_path / "misspelt.yaml"
    misspelt.write_text(FILES[-1].read_text().replace("readinessProbe", "readynessProbe"))
    validator = program("kubernetes-validate", "pip installs it")
    output = subprocess.run([validator, "--strict", *FILES, misspelt], capture_output=True, text=True).stdout
    passed = [line for line in output.splitlines() if " passed " in line and misspelt.name not in line]
    assert len(passed) == len(RESOURCES), output
    assert "'readynessProbe' was unexpected" in output


def test_each_service_and_budget_selects_one_workload_on_the_port_where_it_listens():
    def selected_by(labels):
        [name] = [name for name, spec in WORKLOADS.items() if spec["template"]["metadata"]["labels"] == labels]
        return name

    for name, spec in [*WORKLOADS.items(), *specs_of("PodDisruptionBudget").items()]:
        assert selected_by(spec["selector"]["matchLabels"]) == name
    for service in SERVICES.values():
        container = Pod(selected_by(service["selector"])).container
        [port], [exposed] = service["ports"], container["ports"]
        assert (port["targetPort"], port["port"]) == (exposed["name"], exposed["containerPort"])
        assert port["port"] == {"preheat": Settings().port, "valkey": 6379}[container["name"]]


@pytest.mark.parametrize("workload", ["preheat-router", "preheat-replica"])
def test_a_pod_is_given_longer_than_its_pause_and_its_drain(workload):
    pod = Pod(workload)
    pause = int(pod.container["lifecycle"]["preStop"]["exec"]["command"][1]) if "lifecycle" in pod.container else 0
    drain = parse_duration(tomllib.loads(pod.config)["drain_time"])
    assert pod.spec["terminationGracePeriodSeconds"] >= pause + drain + 20


@pytest.mark.slow
def test_the_pods_work_together_and_a_replica_drains_while_the_other_takes_over(valkey_server, tmp_path):
    valkey_pod, replica_pod, router_pod = map(Pod, ["preheat-valkey", "preheat-replica", "preheat-router"])
    key = SECRETS["TEAM_KEY"]
    addresses = {}  # the loopback address that stands in for each of the cluster's

    def localized(text):
        text = re.sub(r"preheat-[\w.-]+:\d+", lambda found: addresses[found[0]], text)
        return text.replace(DEFAULT_MODEL, str(tiny("qwen3")))

    def start(pod, name):
        """The image's PREHEAT_HOST is left out, so that the test stays on loopback."""
        folder = tmp_path / name
        folder.mkdir()
        (folder / "preheat.toml").write_text(localized(pod.config))
        arguments = [argument.replace("/config/", f"{folder}/") for argument in pod.arguments]
        environment = {variable: localized(value) for variable, value in pod.environment.items()}
        server = stack.enter_context(Server(*arguments, env=environment | {"FAULTS": str(folder)}, program=[FAULTY]))
        assert all(pod.passes(probe, port_of(server)) for probe in PROBES)
        assert "is not a setting" not in server.log
        return server

    def port_of(server):
        return httpx.URL(server.url).port

    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        assert valkey_pod.container["command"] == ["valkey-server"]
        store = stack.enter_context(Valkey(valkey_server, *valkey_pod.arguments))
        assert valkey_pod.passes("readinessProbe", store.port)
        addresses[f"preheat-valkey:{SERVICES['preheat-valkey']['ports'][0]['port']}"] = f"127.0.0.1:{store.port}"
        replicas = []
        stateful_set = WORKLOADS["preheat-replica"]
        domain = f"{stateful_set['serviceName']}:{SERVICES[stateful_set['serviceName']]['ports'][0]['port']}"
        for number in range(stateful_set["replicas"]):
            replicas.append(start(replica_pod, f"replica-{number}"))
            addresses[f"preheat-replica-{number}.{domain}"] = replicas[-1].url.removeprefix("http://")
        router = start(router_pod, "router")
        assert len(router.stats(SECRETS["ADMIN_KEY"])["models"]["chat"]["replicas"]) == len(replicas)

        messages = user(words(900, 0))
        first = ask(router, key, messages=messages)
        holder = explain(router, key, messages=messages)["replica"]
        other = replicas[1 - holder]
        wait_until(lambda: replicas[holder].stats(key)["tiers"]["shared"]["bytes"])
        hold = tmp_path / f"replica-{holder}" / "hold"
        hold.touch()  # this keeps the stream running until the test has seen the drain
        next_turn = [*messages, first["choices"][0]["message"], *user("Go on.")]
        draining = threads.submit(post, router, key, messages=next_turn, stream=True, **ENDLESS | {"max_tokens": 8})
        wait_until(hold.with_name("held").exists)
        replicas[holder].process.terminate()
        wait_until(lambda: not replica_pod.passes("readinessProbe", port_of(replicas[holder])))
        second = ask(router, key, messages=messages)
        hold.unlink()
        *_, last_chunk, done = payloads(draining.result().iter_lines())
        assert (last_chunk["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
        assert replicas[holder].process.wait(60) == 0
        from_valkey = other.stats(SECRETS["ADMIN_KEY"])["tenants"]["team"]["tiers"]["shared"]["hit_tokens"]
        assert from_valkey == cached(second) == prompt_tokens(first)

        # With no replica left, the router is not ready, and is not restarted either.
        other.stop()
        wait_until(lambda: not router_pod.passes("readinessProbe", port_of(router)))
        assert router_pod.passes("livenessProbe", port_of(router))
