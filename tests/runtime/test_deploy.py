"""The files in deploy/, against Kubernetes' schemas and against the server that they start."""

import copy
import re
import sys

import grpc
import kubernetes_validate
import pytest
import trustme
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

import ddpm_prep
from ddpm_prep_server.cli.serve import serve
from ddpm_prep_server.runtime.settings import Settings
from tests.support.harness import ROOT, Server, free_port, run, run_cli, wait_until


def read(path):
    return yaml.safe_load(path.read_text())


MANIFESTS = {m["kind"]: m for m in map(read, (ROOT / "deploy/kubernetes").iterdir())}
POD = MANIFESTS["Deployment"]["spec"]["template"]
[CONTAINER] = POD["spec"]["containers"]
ENV = {variable["name"]: variable.get("value", "") for variable in CONTAINER["env"]}
PORTS = {port["name"]: port["containerPort"] for port in CONTAINER["ports"]}
PROBES = [CONTAINER[f"{kind}Probe"]["grpc"] for kind in ("startup", "readiness", "liveness")]
COMPOSE = read(ROOT / "deploy/compose.yaml")["services"]
LAUNCHES = {"kubernetes": (CONTAINER["args"], ENV)} | {
    f"compose-{name}": (service.get("command", ["serve"]), service["environment"])
    for name, service in COMPOSE.items()
}
VERSIONS = sorted(kubernetes_validate.utils.all_versions())


@pytest.mark.parametrize("version", [VERSIONS[0], VERSIONS[-1]])
@pytest.mark.parametrize("kind", ["Deployment", "Service", "PodDisruptionBudget", "Secret"])
def test_manifest_fits_the_schema(kind, version):
    kubernetes_validate.validate(MANIFESTS[kind], version, strict=True)


def test_misspelt_field_does_not_fit_the_schema():
    deployment = copy.deepcopy(MANIFESTS["Deployment"])
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    container["readynessProbe"] = container.pop("readinessProbe")
    with pytest.raises(kubernetes_validate.ValidationError, match="readynessProbe"):
        kubernetes_validate.validate(deployment, VERSIONS[-1], strict=True)


def test_every_selector_finds_the_pods():
    labels = POD["metadata"]["labels"]
    assert MANIFESTS["Service"]["spec"]["selector"] == labels
    for kind in "Deployment", "PodDisruptionBudget":
        assert MANIFESTS[kind]["spec"]["selector"] == {"matchLabels": labels}


def test_ports_are_those_that_the_server_opens():
    opened = {
        "grpc": int(ENV["DDPM_PREP_LISTEN"].rpartition(":")[2]),
        "health": int(ENV["DDPM_PREP_HEALTH_PORT"]),
        "metrics": int(ENV["DDPM_PREP_METRICS_PORT"]),
    }
    assert opened == PORTS
    assert {probe["port"] for probe in PROBES} == {opened["health"]}
    service = MANIFESTS["Service"]["spec"]
    assert service["clusterIP"] == "None"
    for port in service["ports"]:  # A headless Service maps no ports.
        assert port["port"] == opened[port["targetPort"]]


@pytest.mark.parametrize("launch", LAUNCHES)
def test_variables_are_ones_that_serve_reads(launch):
    _, env = LAUNCHES[launch]
    tokens = {"DDPM_PREP_TOKEN", "HF_TOKEN"}
    assert tokens <= env.keys() <= {option.envvar for option in serve.params} | tokens


@pytest.mark.parametrize("launch", LAUNCHES)
def test_serve_accepts_everything_but_an_empty_token(launch):
    arguments, env = LAUNCHES[launch]
    # The token is checked after the options and model specs are parsed, and before any bind.
    result = run_cli(*arguments, env=env | {"DDPM_PREP_LISTEN": "0.0.0.0:0", "DDPM_PREP_TOKEN": ""})
    assert result.returncode == 2
    assert "callers must authenticate" in result.stderr


def test_there_is_no_default_token():
    secret = MANIFESTS["Secret"]
    assert not secret.keys() & {"data", "stringData"}
    [token] = (variable for variable in CONTAINER["env"] if variable["name"] == "DDPM_PREP_TOKEN")
    assert token["valueFrom"]["secretKeyRef"]["name"] == secret["metadata"]["name"]
    for service in COMPOSE.values():
        assert service["environment"]["DDPM_PREP_TOKEN"].startswith("${DDPM_PREP_TOKEN:?")


def test_the_hubs_token_is_passed_on_and_not_required():
    [token] = (variable for variable in CONTAINER["env"] if variable["name"] == "HF_TOKEN")
    assert token["valueFrom"]["secretKeyRef"]["optional"] is True
    for service in COMPOSE.values():
        assert service["environment"]["HF_TOKEN"] == "${HF_TOKEN:-}"


def test_service_links_are_off_because_they_look_like_options():
    result = run_cli("serve", env={"DDPM_PREP_METRICS_PORT": "tcp://127.0.0.1:9464"})
    assert "--metrics-port" in result.stderr
    assert POD["spec"]["enableServiceLinks"] is False


def test_drain_ends_before_the_kill():
    assert POD["spec"]["terminationGracePeriodSeconds"] > Settings.grace_seconds
    for service in COMPOSE.values():
        assert int(service["stop_grace_period"].removesuffix("s")) > Settings.grace_seconds


def test_server_with_the_pods_environment_passes_its_probes_and_serves_tls(tmp_path):
    name, authority = "ddpm-prep.default.svc", trustme.CA()
    issued = authority.issue_cert(name)
    secret = {"tls.crt": issued.cert_chain_pems[0], "tls.key": issued.private_key_pem}
    [volume] = (volume for volume in POD["spec"]["volumes"] if "secret" in volume)
    [mount] = (mount for mount in CONTAINER["volumeMounts"] if mount["name"] == volume["name"])
    for item in volume["secret"]["items"]:
        secret[item["key"]].write_to_path(tmp_path / item["path"])
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    env = {
        key: value.replace(f"{mount['mountPath']}/", f"{tmp_path}/") for key, value in ENV.items()
    }

    with Server(env=env | {"DDPM_PREP_TOKEN": "token"}) as server:
        with grpc.insecure_channel(server.health_address, [("grpc.enable_http_proxy", 0)]) as port:
            for probe in PROBES:
                request = health_pb2.HealthCheckRequest(service=probe.get("service"))
                reply = health_pb2_grpc.HealthStub(port).Check(request, timeout=10)
                assert reply.status == reply.SERVING
        with server.client(
            token="token", tls_ca=tmp_path / "ca.crt", tls_server_name=name
        ) as client:
            assert client.info().version == ddpm_prep.__version__


@pytest.mark.parametrize(("of_base", "rest"), [("", []), ("/opt/lib", ["/opt/lib"])])
def test_the_cuda_image_looks_for_the_driver_where_gke_mounts_it(of_base, rest):
    stage = (ROOT / "Dockerfile").read_text().split(" AS cuda\n")[1].split("\nFROM ")[0]
    # ENV expands variables as a shell does. An empty entry would mean the working directory.
    exports = [f"export {line}" for line in re.findall(r"^ENV (.*)", stage, re.MULTILINE)]
    script = "\n".join([*exports, 'printf %s "$LD_LIBRARY_PATH"'])
    path = run(["sh", "-c", script], {"LD_LIBRARY_PATH": of_base}).stdout
    assert path.split(":") == ["/usr/local/nvidia/lib64", *rest]


def health_check(address):
    return run([sys.executable, "-m", "ddpm_prep_server.probe", address])


def test_health_check_passes_on_a_serving_server(server):
    assert health_check(server.health_address).returncode == 0


def test_health_check_fails_without_a_server():
    result = health_check(f"127.0.0.1:{free_port()}")
    assert result.returncode == 1
    assert "no answer" in result.stderr


def test_health_check_fails_while_a_model_loads(tmp_path):
    (tmp_path / "endless.py").write_text("import threading\nload = threading.Event().wait\n")
    port = free_port()
    arguments = "--model", "source=endless:load", "--health-port", port
    with Server(*arguments, env={"PYTHONPATH": str(tmp_path)}, wait=False):
        wait_until(lambda: "NOT_SERVING" in health_check(f"127.0.0.1:{port}").stderr, 60)
        assert health_check(f"127.0.0.1:{port}").returncode == 1
