"""Wrong manifests meet the real webhook, through kubectl, as YAML."""

import pytest

from e2e.kube import CRD, Failed

GOOD = """\
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata: {name: encoder}
spec:
  format: onnx
  source: {uri: "pvc://models/encoder.onnx"}
  inputs: [{name: ids, datatype: INT64, shape: [batch, seq]}]
  outputs: [{name: states, datatype: FP32, shape: [batch, seq, 8]}]
  batching: {maxSize: 64}
  replicas: 0
"""
BATCHING = "batching: {maxSize: 64}"
MORE = "replicas: 0"

# What to replace, with what, the field that is blamed, and words of the fix.
MISTAKES = {
    "misspelt field": ("source:", "sorce:", "spec.sorce", 'did you mean "source"?'),
    "misspelt inner field": ("maxSize", "maxsize", "spec.batching.maxsize", '"maxSize"?'),
    "misspelt datatype": ("FP32", "float32", "spec.outputs[0].datatype", 'did you mean "FP32"?'),
    "name read as a boolean": ("name: states", "name: y", "spec.outputs[0].name", "quote it"),
    "axis read as a boolean": ("seq, 8", "n, 8", "spec.outputs[0].shape[1]", "quote it"),
    "number for a mapping": (MORE, "gpu: 1", "spec.gpu", "write gpu: {count: 1}"),
    "string for a number": ("64", '"64"', "spec.batching.maxSize", "remove the quotes"),
    "Triton's dims": ("shape: [batch, seq]", "dims: [-1]", "spec.inputs[0].dims", "write shape"),
    "missing field": ("  format: onnx\n", "", "spec.format", "add it"),
    "other format": ("format: onnx", "format: pytorch", "spec.format", "export the model"),
    "empty axis": ("seq, 8", "seq, 0", "spec.outputs[0].shape[2]", "write a name"),
    "batch not first": ("[batch, seq]", "[seq, batch]", "spec.inputs[0].shape", "that axis first"),
    "output without batch": ("batch, seq, 8", "1, 8", "spec.outputs[0].shape[0]", "[batch,8]"),
    "batch axis without batching": (BATCHING, "", "spec.batching", "add batching"),
    "no batch size": ("64", "0", "spec.batching.maxSize", "remove batching"),
    "delay without a unit": ("64}", "64, maxDelay: 5}", "spec.batching.maxDelay", "2ms"),
    "falling buckets": (
        "64}",
        "64, pad: {axis: seq, buckets: [64, 32]}}",
        "spec.batching.pad.buckets",
        "write [32,64]",
    ),
    "reshape that loses values": (
        "seq, 8]",
        "seq, 8], modelShape: [batch, seq, 4]",
        "spec.outputs[0].modelShape",
        "only merge, split, add or drop",
    ),
    "unknown axis": (MORE, "maxLengths: {sequ: 9}", "spec.maxLengths.sequ", '"seq"?'),
    "local path": ("pvc://models/", "./", "spec.source.uri", "kubectl create configmap"),
    "plain http": ("pvc://", "http://", "spec.source.uri", "use https://"),
    "memory in millibytes": (
        MORE,
        "resources: {limits: {memory: 512m}}",
        "spec.resources.limits.memory",
        '"512Mi"?',
    ),
    "batchyard's own label": (
        MORE,
        "pod: {labels: {batchyard.dev/model: other}}",
        'spec.pod.labels["batchyard.dev/model"]',
        "a key of your own",
    ),
    "name unfit for a Service": ("name: encoder", "name: bert.v2", "metadata.name", '"bert-v2"'),
}


def refusal(kubectl, text: str, *flags: str) -> str:
    with pytest.raises(Failed) as failed:
        kubectl("apply", *flags, "-f", "-", stdin=text)
    assert f'admission webhook "{CRD}" denied the request' in str(failed.value)
    return str(failed.value)


@pytest.mark.parametrize(("old", "new", "field", "fix"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_refused_with_its_fix(shared, old, new, field, fix):
    blocks = refusal(shared, GOOD.replace(old, new)).split("\n\n")
    blamed = [block for block in blocks if block.startswith(f"{field}\n")]
    assert blamed, blocks
    assert fix in blamed[0].partition("fix:")[2]


@pytest.mark.parametrize("side", ["false", "true"])
def test_all_problems_come_at_once_in_creates_and_updates(kubectl, side):
    flag = f"--server-side={side}"
    wrong = GOOD.replace("FP32", "FP23").replace("maxSize", "maxsize").replace(MORE, "gpu: 1")
    assert "has 3 problems" in refusal(kubectl, wrong, flag)
    kubectl("apply", flag, "-f", "-", stdin=GOOD)
    assert "has 3 problems" in refusal(kubectl, wrong, flag)


@pytest.mark.parametrize("side", ["false", "true"])
def test_a_null_field_is_an_absent_one(kubectl, side):
    def revision(text: str) -> str:
        kubectl("apply", f"--server-side={side}", "-f", "-", stdin=text)
        return kubectl.wait_ready("encoder")["targetRevision"]

    assert revision(GOOD + "  gpu:\n  queue: {timeout: null}\n") == revision(GOOD)


def test_explain_describes_inner_fields(shared):
    explained = shared("explain", "im.spec.batching.pad")
    assert "Pads one axis" in explained
    assert "buckets" in explained
