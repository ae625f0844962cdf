"""Two things that take over a minute each, and so run side by side."""

import base64
import ssl
from datetime import UTC, datetime

import pytest

from batchyard_operator import certificates
from e2e.kube import eventually
from e2e.models import adder, ask, config_map, manifest, repeating, v1

LOAD_SECONDS = 75
SLOW_SERVER = f"""
import http.server, pathlib, ssl, time

model = pathlib.Path("/files/model.onnx").read_bytes()

class Trickle(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", str(len(model)))
        self.end_headers()
        for byte in model:
            time.sleep({LOAD_SECONDS} / len(model))
            self.wfile.write(bytes([byte]))

context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
context.load_cert_chain("/files/tls.pem")
server = http.server.ThreadingHTTPServer(("", 8443), Trickle)
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
"""


@pytest.fixture(scope="module", autouse=True)
def slow_model(shared, helm):
    """A model whose download, over https, takes longer than the liveness probe would allow."""
    host = f"files.{shared.namespace}.svc"
    files = config_map("files", adder(5))
    files["data"] = {"tls.pem": certificates.issue(host, datetime.now(UTC)).pem.decode()}
    container = {
        "name": "files",
        "image": helm.image,
        "command": ["python", "-c", SLOW_SERVER],
        "readinessProbe": {"tcpSocket": {"port": 8443}, "periodSeconds": 1},
        "volumeMounts": [{"name": "files", "mountPath": "/files"}],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "runAsNonRoot": True,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    volumes = [{"name": "files", "configMap": {"name": "files"}}]
    spec = {"containers": [container], "volumes": volumes, "terminationGracePeriodSeconds": 1}
    server = v1("Pod", "files", spec=spec)
    server["metadata"]["labels"] = {"app": "files"}
    eventually(lambda: shared.get("serviceaccount", "default"))
    shared.apply(
        files,
        server,
        v1("Service", "files", spec={"selector": {"app": "files"}, "ports": [{"port": 8443}]}),
        # The certificate reaches the model's pod as an extra file, and its path as a variable.
        v1("Secret", "trust", stringData={"SSL_CERT_FILE": "/mnt/source-0/tls.pem"}),
    )
    eventually(lambda: served_certificate(shared.address("files"), 8443))
    source = {
        "uri": f"https://{host}:8443/model.onnx",
        "files": [{"path": "tls.pem", "uri": "configmap://files/tls.pem"}],
        "secretName": "trust",
    }
    shared.apply(manifest("slow", source=source))
    shared.wait_reason("slow", "Starting")


def served_certificate(address: str, port: int) -> str | None:
    try:
        return ssl.get_server_certificate((address, port), timeout=2)
    except OSError:
        return None


def test_the_webhook_replaces_a_lost_certificate_without_refusing_an_apply(system):
    selector = "app.kubernetes.io/component=webhook"
    addresses = [pod["status"]["podIP"] for pod in system.get("pods", "-l", selector)["items"]]

    def stored() -> str:
        secret = system.get("secret", "batchyard-webhook")
        return base64.b64decode(secret["data"]["tls.pem"]).decode()

    def all_serve_what_is_stored() -> bool:
        return all((served_certificate(each, 9443) or "none") in stored() for each in addresses)

    def keep_applying(stop) -> None:
        while not stop.wait(0.5):
            system.apply(manifest("probe"), flags=("--dry-run=server",))

    old = stored()
    with repeating(keep_applying):
        system("delete", "secret", "batchyard-webhook")
        assert eventually(stored) != old
        eventually(all_serve_what_is_stored, 120)
    # New pods mean new connections, on which the API server checks the new certificate.
    with repeating(keep_applying):
        system("rollout", "restart", "deployment/batchyard-webhook")
        system("rollout", "status", "deployment/batchyard-webhook", "--timeout=120s")


def test_a_slow_load_is_not_killed_by_its_probes(shared):
    shared.wait_ready("slow", 180)
    [pod] = shared.pods("slow")
    [container] = pod["status"]["containerStatuses"]
    [ready] = [each for each in pod["status"]["conditions"] if each["type"] == "Ready"]
    started = datetime.fromisoformat(container["state"]["running"]["startedAt"])
    waited = (datetime.fromisoformat(ready["lastTransitionTime"]) - started).total_seconds()
    probe = pod["spec"]["containers"][0]["livenessProbe"]
    assert waited >= LOAD_SECONDS > probe["periodSeconds"] * probe["failureThreshold"]
    assert container["restartCount"] == 0
    assert ask(shared.address("slow"), "slow") == 5
