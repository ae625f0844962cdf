"""batchyard as a user gets it: installed into a new environment, away from the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import servers

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_validate_and_serve_work(tmp_path, monkeypatch, source):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    subprocess.run(
        ["env/bin/pip", "install", "-qc", ROOT / "constraints.txt", requirement], check=True
    )

    example = ROOT / "examples/digits"
    assert subprocess.check_output(["env/bin/batchyard", "validate", example]) == b"valid: digits\n"
    monkeypatch.setattr(servers, "COMMAND", ["env/bin/batchyard"])
    with servers.Process(example) as served:
        served.read_until("ready")
        _, reply = served.post(
            (example / "seven.json").read_bytes(), path="/v2/models/digits/infer"
        )
        assert reply["outputs"][0]["data"] == [7]
        assert served.client("grpc").is_model_ready("digits")
