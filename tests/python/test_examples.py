"""The two ensembles in examples/, against their parts run directly."""

import io
import json
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from tritonclient.utils import InferenceServerException

from tests.support.servers import Process

EXAMPLES = Path(__file__).parents[2] / "examples"
CLASSIFIERS = ["hue", "warmth", "exposure", "lit-from", "lit-side", "lit-part"]


@pytest.fixture(scope="module")
def images():
    with Process(EXAMPLES / "images") as served:
        served.read_until(" ready")
        yield served


def png(array):
    Image.fromarray(np.uint8(array)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def best_scores(file, sessions):
    def run(name, pixels):
        return sessions[name].run(None, {"pixels": pixels})[0]

    image = Image.open(io.BytesIO(file))
    small, large = (
        np.float32([image.resize((n, n))]).transpose(0, 3, 1, 2) / 255 for n in (32, 64)
    )
    scores = {
        name: run(name, run("grey", large) if "lit" in name else small) for name in CLASSIFIERS
    }
    quarters = [large[..., y : y + 32, x : x + 32] for y in (0, 32) for x in (0, 32)]
    scores["scene"] = np.mean([run("terrain", each) for each in quarters], axis=0)
    return image.size, {name: each.max() for name, each in scores.items()}


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_32_callers_each_get_the_reports_on_their_own_images(images, protocol):
    random, barrier = np.random.default_rng(0), threading.Barrier(33)
    sent = [
        [
            png(random.integers(0, 256, (3, 3, 3)).repeat(5 + caller, 0).repeat(9 + row, 1))
            for row in range(1 + caller % 3)
        ]
        for caller in range(32)
    ]

    def call(files):
        barrier.wait()
        return images.result(protocol, {"image": np.array(files, object)}, "describe").as_numpy(
            "report"
        )

    bad = images.pool.submit(call, [b"not an image"])
    answers = list(images.pool.map(call, sent))
    with pytest.raises(InferenceServerException, match=r"decode.*send a PNG"):
        bad.result()
    sessions = {
        path.stem: onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        for path in (EXAMPLES / "images/models").iterdir()
    }
    for files, reports in zip(sent, answers, strict=True):
        for file, report in zip(files, map(json.loads, reports), strict=True):
            size, scores = best_scores(file, sessions)
            assert (report.pop("width"), report.pop("height")) == size
            assert {name: each["score"] for name, each in report.items()} == pytest.approx(
                scores, abs=1e-4
            )


def test_the_example_client_describes_a_sky(images, tmp_path):
    sky = np.full((40, 60, 3), [90, 160, 250])
    sky[:20, :30] += [60, 60, 0]
    (tmp_path / "sky.png").write_bytes(png(sky))
    command = [
        sys.executable,
        EXAMPLES / "images/describe.py",
        f"--url=127.0.0.1:{images.ports['grpc']}",
    ]
    report = json.loads(subprocess.check_output([*command, tmp_path / "sky.png"]))
    classes = [report[name]["class"] for name in [*CLASSIFIERS[:5], "scene"]]
    assert classes == ["blue", "cool", "bright", "above", "left", "sky"]


@pytest.mark.hub
@pytest.mark.timeout(600)
def test_embeddings_match_the_tokenizer_and_the_encoder_run_directly():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    repository = "Xenova/all-MiniLM-L6-v2"
    texts = ["", "A cat sleeps", "Grüße aus Köln, 東京", "Rates rose again. " * 9, "long " * 900]
    sent = [
        [f"{text} {caller}" for text in (texts * 2)[caller % 5 :][: 1 + caller % 3]]
        for caller in range(16)
    ] + [texts]
    with Process(EXAMPLES / "embeddings", EXAMPLES / "minilm") as served:
        served.read_until(" ready")

        def call(batch):
            return served.result("grpc", {"text": np.array(batch, object)}, "embed").as_numpy(
                "embedding"
            )

        answers = list(served.pool.map(call, sent))
    encode = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")).compile().encode
    encoder = onnxruntime.InferenceSession(
        hf_hub_download(repository, "onnx/model.onnx"), providers=["CPUExecutionProvider"]
    )
    for batch, answer in zip(sent, answers, strict=True):
        for text, embedding in zip(batch, answer, strict=True):
            ids = np.int64([[token for token in encode(text).ids if token]])  # 0 is padding
            inputs = {
                "input_ids": ids,
                "attention_mask": np.ones_like(ids),
                "token_type_ids": 0 * ids,
            }
            mean = encoder.run(None, inputs)[0][0].mean(axis=0)
            np.testing.assert_allclose(embedding, mean / np.linalg.norm(mean), atol=1e-5)
