"""launch/serve.yaml, deployed on a real Ray cluster."""

import subprocess

import psutil
import pytest
import yaml

from benchmarks.harness.nodes import free_ports, ray_node
from tests.actors.serve.support import REQUEST
from tests.support.command import ROOT, wait_until
from tests.support.loopback import cluster_environment
from tests.support.server import TOKEN, Client


@pytest.mark.slow
def test_two_replicas_serve_with_the_token_and_the_limits(ranker, expected, tmp_path):
    env = cluster_environment(tmp_path / "home") | {"SHARDLINE_TOKEN": TOKEN}
    head, dashboard, client_port, port = free_ports(4)
    config = yaml.safe_load((ROOT / "launch" / "serve.yaml").read_text())
    config["http_options"]["port"] = port
    config["applications"][0]["args"] = {
        "location": str(ranker),
        "max_rows": 3,
        "max_body_mb": 0.01,
    }
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))

    def described():
        """What the dashboard shows of Serve, with the deployed config."""
        return Client(dashboard, env["RAY_AUTH_TOKEN"]).get("/api/serve/applications/").answer()

    def is_running():
        application = described()["applications"]["shardline"]
        assert application["status"] in ("NOT_STARTED", "DEPLOYING", "RUNNING"), application
        return application["status"] == "RUNNING"

    options = ["--head", "--num-cpus=2", "--num-gpus=0", "--no-monitor", f"--port={head}"]
    options += [f"--dashboard-port={dashboard}", f"--ray-client-server-port={client_port}"]
    with ray_node(env, *options):
        deploy = ["serve", "deploy", "serve.yaml", f"--address=http://127.0.0.1:{dashboard}"]
        subprocess.run(deploy, cwd=tmp_path, env=env, check=True, timeout=200)
        wait_until(is_running)
        bound = [x.laddr for x in psutil.net_connections("tcp") if x.status == psutil.CONN_LISTEN]
        assert [address.ip for address in bound if address.port == port] == ["127.0.0.1"]

        client = Client(port, TOKEN)
        replicas = set()
        while len(replicas) < 2:
            assert client.predict(REQUEST)["score"] == expected
            replicas.add(client.metric("process_start_time_seconds"))
        Client(port).post("/predict", REQUEST).refusal(401)
        assert Client(port).health() == {"status": "ok"}
        assert "'item'" in client.post("/predict", REQUEST | {"item": [1] * 4}).refusal(413)
        assert "10,000 bytes" in client.post("/predict", iter([b" " * 10_001])).refusal(413)
        assert "'seen'" in client.post("/predict", REQUEST | {"seen": [1, 2]}).refusal()
        assert client.get("/v2/models/model").answer()["versions"] == ["1"]
        assert TOKEN not in str(described())
