"""Builds ensembles of tiny ONNX models."""

import json

from tests.support import manifests
from tests.support.manifests import manifest, tensor
from tests.support.servers import Served, models_at

COLUMN = ["batch", 1]


def step(model, inputs, outputs, **more):
    """A map given as one name is for a member's x, or y."""
    inputs = {"x": inputs} if isinstance(inputs, str) else inputs
    outputs = {"y": outputs} if isinstance(outputs, str) else outputs
    return {"model": model, "inputs": inputs, "outputs": outputs, **more}


def chain(*models):
    names = ["x", *(f"t{index}" for index in range(1, len(models))), "y"]
    return [step(model, names[index], names[index + 1]) for index, model in enumerate(models)]


def ensemble(steps, name="m", shape=COLUMN, **spec):
    tensors = {"inputs": [tensor("x", shape=shape)], "outputs": [tensor("y", shape=shape)]}
    return manifest(
        name, **{"format": "ensemble", "source": None, "steps": steps, **tensors, **spec}
    )


class Ensembles(Served):
    def __init__(self, folder, ensembles, members):
        """Each member is a graph, or a graph and fields for its spec."""
        paths = [folder / "ensembles.json"]
        paths[0].write_text("\n".join(map(json.dumps, ensembles)))
        for name, member in members.items():
            graph, spec = member if isinstance(member, tuple) else (member, {})
            paths.append(manifests.write(folder / name, graph, name, **spec))
        super().__init__(models_at(*paths))

    def __getitem__(self, name):
        return self.server.catalog.find(name, "")

    def hold_member(self, name):
        self.model, before = self[name], self.model
        gate, self.model = self.hold(), before
        return gate

    def counts(self, name):
        """Requests answered, rows and runs."""
        counted = self.statistics(name)
        answered = counted["inference_stats"]["success"]["count"]
        return answered, counted["inference_count"], counted["execution_count"]
