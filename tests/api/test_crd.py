from pathlib import Path

from batchyard_api import crd


def nodes(schema, path="spec"):
    yield path, schema
    for name, child in schema.get("properties", {}).items():
        yield from nodes(child, f"{path}.{name}")
    if "items" in schema:
        yield from nodes(schema["items"], f"{path}[]")


def test_the_committed_file_is_current():
    committed = Path(__file__).parents[2] / "crds/inferencemodels.yaml"
    assert committed.read_text() == crd.as_yaml(), "run: make generate"


def test_the_schema_describes_every_field_and_leaves_judging_to_the_webhook():
    schema = crd.definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    every = dict(nodes(schema["properties"]["spec"]))
    assert "spec.batching.pad.buckets" in every
    assert every.pop("spec.replicas")["default"] == 1
    for path, node in every.items():
        assert node["x-kubernetes-preserve-unknown-fields"], path
        assert not node.keys() & {"enum", "required"}, path
        assert path.endswith("[]") or node["description"], path
