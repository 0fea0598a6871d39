"""The files in deploy/, run as far as they can be without a cluster."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import openai
import pytest
import yaml
from conftest import BINARY
from probes import eventually, free_port, metric

DEPLOY = Path(__file__).parents[2] / "deploy"
TINY = str(Path(__file__).parents[1] / "serve/fixtures/tiny")
SECRET = {"api-key": "sesame", "kv-secret": "a secret of some length"}


def workload(name: str) -> Any:
    return list(yaml.safe_load_all((DEPLOY / f"kubernetes/{name}.yaml").read_text()))[1]


def environment(container: Any) -> dict[str, str]:
    keys = {each["name"]: each["valueFrom"]["secretKeyRef"]["key"] for each in container["env"]}
    return os.environ | {name: SECRET[key] for name, key in keys.items() if key in SECRET}


def router_command(container: Any) -> list[str]:
    """The pod's command, which is also the image's own, with the paths of this checkout."""
    dockerfile = (DEPLOY / "router.Dockerfile").read_text()
    [entrypoint] = re.findall(r"^ENTRYPOINT (.*)", dockerfile, re.MULTILINE)
    [(source, target)] = re.findall(r"^COPY (\S+) (\S+)", dockerfile, re.MULTILINE)
    assert container["command"] == json.loads(entrypoint) == ["python", target]
    return [sys.executable, str(DEPLOY / source)]


def status(url: str, body: Any, key: str | None) -> int:
    headers = {"Content-Type": "application/json"}
    headers |= {} if key is None else {"Authorization": f"Bearer {key}"}
    data = None if body is None else json.dumps(body).encode()
    try:
        return urllib.request.urlopen(urllib.request.Request(url, data, headers)).status
    except urllib.error.HTTPError as error:
        return error.code


@pytest.mark.parametrize("key", [None, "", "\n"])
def test_no_pod_starts_without_a_key(key: str | None) -> None:
    for name in ["prefill", "decode", "router"]:
        [container] = workload(name)["spec"]["template"]["spec"]["containers"]
        variable = "OPENAI_API_KEY" if name == "router" else "TERRACE_API_KEY"
        env = environment(container) | {variable: key}
        env = {name: value for name, value in env.items() if value is not None}
        args = [
            arg.replace("/etc/terrace", str(DEPLOY / "kubernetes")) for arg in container["args"]
        ]
        args = [re.sub(r"http://\S+", f"http://127.0.0.1:{free_port()}", arg) for arg in args]
        command = router_command(container) if name == "router" else [BINARY]
        command += [*args, "--port=0"] + ([] if name == "router" else [TINY])
        ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        assert ended.returncode == 1
        assert variable in ended.stderr or "an API key is empty" in ended.stderr


def test_the_manifests_commands_make_a_working_cluster(spawn: Callable[..., Any]) -> None:
    """Each pod is a process with a tiny model, and a port on loopback in place of its name."""
    urls: dict[str, str] = {}
    workers: dict[str, Any] = {}

    def localize(container: Any) -> list[str]:
        text = "\n".join(container["args"]).replace("/etc/terrace", str(DEPLOY / "kubernetes"))
        text = re.sub(r"http://\S+", lambda found: urls[found[0]], text)
        return text.replace("0.0.0.0", "127.0.0.1").splitlines()

    for role in ["prefill", "decode"]:
        spec = workload(role)["spec"]
        [container] = spec["template"]["spec"]["containers"]
        small = "--backend cpu --threads 1 --kv-device 1MiB --kv-host 1MiB --served-model-name m"
        for replica in range(spec["replicas"]):
            command = [BINARY, *localize(container), TINY, *small.split()]
            process = spawn(
                [*command, "--host=127.0.0.1", "--port=0"],
                stdout=subprocess.PIPE,
                env=environment(container),
            )
            process.url = process.stdout.readline().split()[-1]
            urls[f"http://terrace-{role}-{replica}.{spec['serviceName']}:8000"] = process.url
            workers[f"{role}-{replica}"] = process

    [container] = workload("router")["spec"]["template"]["spec"]["containers"]
    assert {arg.split("=")[1] for arg in container["args"] if "http://" in arg} == set(urls)
    port = free_port()
    ports = [f"--port={port}", f"--prometheus-port={free_port()}", "--log-level=error"]
    spawn([*router_command(container), *localize(container), *ports], env=environment(container))

    def ask(letter: str) -> Any:
        client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key=SECRET["api-key"], max_retries=0
        )
        messages: Any = [{"role": "user", "content": letter * 100}]
        schema = {
            "type": "object",
            "properties": {"a": {"const": 1}},
            "additionalProperties": False,
        }
        form: Any = {
            "type": "json_schema",
            "json_schema": {"name": "s", "schema": schema | {"required": ["a"]}},
        }
        reply = client.chat.completions.create(model="m", messages=messages, response_format=form)
        return json.loads(reply.choices[0].message.content or "")

    assert eventually(lambda: ask("a")) == {"a": 1}
    decoders = [workers["decode-0"], workers["decode-1"]]
    assert sum(metric(worker, "terrace_kv_handoff_blocks_total") for worker in decoders) == 7
    with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(base_url=decoders[0].url + "/v1", api_key="none").models.list()

    chat = {"model": "m", "messages": [{"role": "user", "content": "?"}], "max_tokens": 1}
    routes = {
        "/v1/chat/completions": chat,
        "/v1/completions": {"model": "m", "prompt": "?"},
        "/v1/kv/lookup": {"prompt": "?"},
        "/v1/models": None,
        "/list_workers": None,
        f"/remove_worker?url={decoders[0].url}": {},
    }
    for route, body in routes.items():
        for key in [None, "", "none", "sesam", "sesame2"]:
            assert status(f"http://127.0.0.1:{port}{route}", body, key) == 401, (route, key)
    assert status(f"http://127.0.0.1:{port}/v1/chat/completions", chat, "sesame") == 200

    for name in ["prefill-0", "decode-1"]:
        workers[name].terminate()
        assert workers[name].wait(60) == 0
    assert eventually(lambda: [ask(letter) for letter in "cdef"]) == [{"a": 1}] * 4


def test_prometheus_has_data_for_every_query_of_the_dashboard(
    spawn: Callable[..., Any], tmp_path: Path
) -> None:
    prometheus = shutil.which("prometheus") or pytest.skip("prometheus is not on the PATH")
    flags = "--backend cpu --port 0 --kv-device 1MiB --kv-host 1MiB --api-key sesame".split()
    server = spawn([BINARY, "serve", TINY, *flags], stdout=subprocess.PIPE)
    url, address = server.stdout.readline().split()[-1], f"127.0.0.1:{free_port()}"
    job = {"job_name": "terrace", "static_configs": [{"targets": [url.removeprefix("http://")]}]}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=error"]
    spawn([prometheus, *flags, f"--web.listen-address={address}"], cwd=tmp_path)

    def query(expression: str) -> list[float]:
        expression = expression.replace("$model", ".+").replace("$__rate_interval", "5m")
        query = urllib.parse.urlencode({"query": expression})
        reply = json.load(urllib.request.urlopen(f"http://{address}/api/v1/query?{query}"))
        return [float(sample["value"][1]) for sample in reply["data"]["result"]]

    panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
    client = openai.OpenAI(base_url=url + "/v1", api_key="sesame")

    def all_have_data() -> None:
        messages: Any = [{"role": "user", "content": "a" * 100}]
        client.chat.completions.create(model=TINY, messages=messages, max_tokens=4, temperature=0)
        assert query("up") == [1]
        for panel in panels:
            results = [query(target["expr"]) for target in panel["targets"]]
            assert all(found and all(map(math.isfinite, found)) for found in results), panel
            if re.search("^Time|okens", panel["title"]):
                assert all(max(found) > 0 for found in results), panel

    eventually(all_have_data)
