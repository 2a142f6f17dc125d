"""What deploy/ must agree with in the server. No test has a cluster or a Grafana."""

import json
import re
from collections import defaultdict

import pytest
import typer.main
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support import tiny
from tests.support.adapters import adapt
from tests.support.server import ROOT, Server, wait_for
from trireme.cli.main import app

DASHBOARD = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
VARIABLES = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}
OBJECTS = {
    (each["kind"], each["metadata"]["name"]): each["spec"]
    for file in ("replicas.yaml", "inference-gateway.yaml")
    for each in yaml.safe_load_all((ROOT / "deploy" / file).read_text())
    if "spec" in each
}
POD = OBJECTS["Deployment", "trireme-replica"]["template"]
[CONTAINER] = POD["spec"]["containers"]
ENVIRONMENT = {variable["name"]: variable["value"] for variable in CONTAINER["env"]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """With an adapter, as the shared servers have none."""
    base = tiny.llama(tmp_path_factory.mktemp("base"))
    adapter = adapt(base, tmp_path_factory.mktemp("adapter"))
    with Server.serve("--model-id", base.folder, "--lora-adapters", f"sql={adapter.folder}") as server:
        yield server


@pytest.fixture(scope="module")
def labels(server):
    """Of each series, once an adapter has answered and a request has failed."""
    body = {"model": "sql", "prompt": "Hi"}
    assert server.call("/v1/completions", body | {"max_tokens": 2})[0] == 200
    assert server.call("/v1/completions", body | {"max_tokens": 10**6})[0] == 400
    wait_for(lambda: 'adapter="sql"' in server.call("/metrics")[1])
    labels = defaultdict(lambda: {"job", "instance"})  # Prometheus adds these.
    for family in text_string_to_metric_families(server.call("/metrics")[1]):
        for sample in family.samples:
            labels[sample.name] |= sample.labels.keys()
    return dict(labels)


def test_the_dashboard_s_metrics_and_labels_exist(labels):
    for target in TARGETS:
        query = target["expr"]
        selectors = re.findall(r"([\w:]+){(.*?)}", query)
        assert len(selectors) == len(re.findall(r"\b(?:trireme_|tgi_|vllm:|nv_)", query)) > 0
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"\bby \((.*?)\)", query))))
        shown = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        assert shown <= grouped or "sum" not in query
        assert set(re.findall(r"\$(\w+)", query)) <= {*VARIABLES, "__rate_interval"}
        for metric, matchers in selectors:
            assert grouped | shown | set(re.findall(r"(\w+)[=!]", matchers)) <= labels[metric], query


@pytest.mark.parametrize("name", ["job", "instance", "model"])
def test_the_dashboard_s_variables_have_values(labels, name):
    metric, label = re.fullmatch(r"label_values\((\w+).*, (\w+)\)", VARIABLES[name]["query"]).groups()
    assert label == name and label in labels[metric]


def test_the_manifests_paths_are_routes(server):
    [rule] = OBJECTS["HTTPRoute", "trireme"]["rules"]
    for match in rule["matches"]:
        assert server.call(match["path"]["value"])[0] in (200, 405), match
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert server.call(CONTAINER[probe]["httpGet"]["path"])[0] == 200


def test_serve_reads_each_of_a_replica_s_variables():
    read = set()
    for flag in typer.main.get_command(app).commands["serve"].params:
        read.update([flag.envvar] if isinstance(flag.envvar, str) else flag.envvar or [])
    assert ENVIRONMENT.keys() <= read


def test_a_replica_has_time_to_drain():
    needed = CONTAINER["lifecycle"]["preStop"]["sleep"]["seconds"] + int(ENVIRONMENT["GRACEFUL_TERMINATION_TIMEOUT"])
    assert POD["spec"]["terminationGracePeriodSeconds"] >= needed + 10  # Triton has to stop too.


def test_the_pool_leads_to_the_replicas_and_its_picker():
    pool = OBJECTS["InferencePool", "trireme"]
    port = int(ENVIRONMENT["PORT"])
    assert (pool["selector"]["matchLabels"], pool["targetPorts"]) == (POD["metadata"]["labels"], [{"number": port}])
    service = OBJECTS["Service", pool["endpointPickerRef"]["name"]]
    assert [each["port"] for each in service["ports"]] == [pool["endpointPickerRef"]["port"]["number"]]
    picker = OBJECTS["Deployment", "trireme-picker"]["template"]["metadata"]["labels"]
    [allowed] = OBJECTS["NetworkPolicy", "trireme-replica"]["ingress"]
    assert (service["selector"], allowed["ports"]) == (picker, [{"port": port}])
    assert {"podSelector": {"matchLabels": picker}} in allowed["from"]
