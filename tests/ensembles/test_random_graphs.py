"""No caller ever gets another's tensors: random graphs under load, against a plain evaluation."""

import asyncio
import random
import time

import numpy as np
import pytest

from batchyard_runtime.errors import BadRequestError, ServingError
from batchyard_runtime.scheduling.request import Callbacks
from tests.ensembles.support import ensemble, step
from tests.support.graphs import graph, node
from tests.support.manifests import tensor

PRIME = 1_000_003
CALLERS = 300
IN_PYTHON = """
import json
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        x, k = (pb.get_input_tensor_by_name(request, name).as_numpy() for name in "xk")
        assert json.loads(request.parameters()) == {{"caller": request.request_id()}}
        if ((x + 1) % {fussy} == 0).any():
            return pb.InferenceResponse(error=pb.TritonError("no", pb.TritonError.INVALID_ARG))
        y, z = ({a} * x + k) % {prime}, (x + {b}) % {prime}
        return pb.InferenceResponse([pb.Tensor("y", y), pb.Tensor("z", z)])
"""


class Arithmetic:
    """y = (a x + k) mod PRIME and z = (x + b) mod PRIME. It fails if any x is 0 mod `fussy`."""

    def __init__(self, dice):
        self.a, self.b = dice.randrange(2, 999), dice.randrange(999)
        self.fussy = dice.choice([PRIME + 1, PRIME + 1, 151])

    def evaluate(self, inputs, outputs):
        x, k = inputs["x"], inputs["k"]
        if ((x + 1) % self.fussy == 0).any():
            raise BadRequestError
        return {"y": (self.a * x + k) % PRIME, "z": (x + self.b) % PRIME}

    def member(self, dice, python_file=None):
        nodes = [
            node("Add", "x one", "next"),
            node("Mod", "next fussy", "rest"),
            node("Equal", "rest zero", "bad"),
            node("Where", "bad one zero", "index"),
            node("Gather", "only index", "nothing"),
            node("Add", "x nothing", "checked"),
            node("Mul", "checked a", "scaled"),
            node("Add", "scaled k", "sum"),
            node("Mod", "sum prime", "y"),
            node("Add", "checked b", "shifted"),
            node("Mod", "shifted prime", "z"),
        ]
        weights = {"a": self.a, "b": self.b, "fussy": self.fussy, "prime": PRIME, "only": [0]}
        batching = dice.choice(
            [
                {"maxSize": 16},
                {"maxSize": 40, "maxDelay": "1ms", "preferredSizes": [5]},
                {"maxSize": dice.randint(1, 5), "split": True},
                {"maxSize": 16, "merge": False},
                {"maxSize": 16, "preserveOrder": True},
                {"maxSize": 16, "pad": {"axis": "n", "buckets": [2, 4]}},
                None,
            ]
        )
        x, k, y, z = (
            tensor(name, "INT64", ["batch" if batching else "rows", "n"]) for name in "xkyz"
        )
        spec = {"batching": batching, "instances": dice.randint(1, 3)}
        if python_file:
            python_file.write_text(IN_PYTHON.format(**weights))
            spec |= {"format": "python", "source": {"uri": str(python_file)}}
            spec["batching"] = batching and {**batching, "pad": None}
        return graph(nodes, [x, k], [y, z], zero=0, one=1, **weights), spec


class Graph:
    """An ensemble with the same tensors as a member, so that it can be one."""

    def __init__(self, dice, members):
        self.members, self.steps, known = dict(members), [], ["x", "k"]
        for index in range(dice.randint(0, 5)):
            self._add(
                dice,
                {"x": dice.choice(known), "k": dice.choice(known)},
                {"y": f"y{index}", "z": f"z{index}"},
            )
            known += f"y{index}", f"z{index}"
        # The last steps read all that is still unread, since admission refuses a dead step.
        read = {name for each in self.steps for name in each["inputs"].values()}
        last = dice.choice(known)
        for index, name in enumerate(name for name in known if name not in read):
            self._add(dice, {"x": name, "k": last}, {"y": (last := f"joined{index}")})
        self._add(dice, {"x": last, "k": "k"}, {"y": "y"})
        self._add(dice, {"x": dice.choice(known), "k": "x"}, {"z": "z"})

    def _add(self, dice, inputs, outputs):
        self.steps.append(step(dice.choice(list(self.members)), inputs, outputs))

    def evaluate(self, inputs, outputs):
        needed = set(outputs)
        for each in reversed(self.steps):
            if needed & {*each["outputs"].values()}:
                needed |= {*each["inputs"].values()}
        made = dict(inputs)
        for each in self.steps:
            if asked := [theirs for theirs, ours in each["outputs"].items() if ours in needed]:
                given = {theirs: made[ours] for theirs, ours in each["inputs"].items()}
                result = self.members[each["model"]].evaluate(given, asked)
                made |= {each["outputs"][theirs]: result[theirs] for theirs in asked}
        return made

    def manifest(self, dice, name):
        x, k, y, z = (tensor(each, "INT64", ["batch", "n"]) for each in "xkyz")
        batching = {"maxSize": 16, "split": True, "merge": dice.random() < 0.8}
        steps = dice.sample(self.steps, len(self.steps))
        return ensemble(
            steps,
            name,
            inputs=[x, k],
            outputs=[y, z],
            batching=batching,
            instances=dice.choice([1, 3, 64]),
        )


def slow_down(model, dice):
    backend = model.instances.runner.backend
    backend.steady, run = False, backend.run
    backend.run = lambda *arguments: (time.sleep(dice.random() / 2000), run(*arguments))[1]


async def crowd(served, models, dice):
    """Each caller's model, inputs, outputs, whether it left, and all that it heard."""
    callers, rng = [], np.random.default_rng(dice.randrange(2**32))
    for caller in map(str, range(CALLERS)):
        name = dice.choice(["m", "m", "m", *models])
        model, heard = served[name], []
        most = model.spec.batching.max_size if model.spec.batching else 4
        shape = (
            min(dice.choice([1, 1, 1, 2, 3, 20]), 20 if model.spec.steps else most),
            dice.randint(1, 3),
        )
        inputs = {each: rng.integers(PRIME, size=shape) for each in "xk"}
        outputs = dice.choice([("y",), ("z",), ("z", "y"), ("z", "y")])
        request = model.submit(
            inputs,
            outputs,
            Callbacks(heard.append, heard.append),
            request_id=caller,
            parameters={"caller": caller},
        )
        if leaves := dice.random() < 0.1:
            asyncio.get_running_loop().call_later(
                dice.random() / 200, model.scheduler.abandon, request
            )
        callers.append((name, inputs, outputs, leaves, heard))
        if dice.random() < 0.05:
            await asyncio.sleep(dice.random() / 500)
    while not all(served[name].scheduler.idle for name in models):  # noqa: ASYNC110
        await asyncio.sleep(0.005)
    return callers


@pytest.mark.parametrize("seed", range(30))
def test_every_caller_gets_what_a_plain_evaluation_gives(serve_all, tmp_path, seed):
    dice = random.Random(seed)
    members = {f"net{index}": Arithmetic(dice) for index in range(4)}
    inner = Graph(dice, members)
    graphs = {"m": Graph(dice, members | {"inner": inner}), "inner": inner}
    in_python = {"net3": tmp_path / "model.py"} if seed % 2 else {}
    served = serve_all(
        *(each.manifest(dice, name) for name, each in graphs.items()),
        **{name: each.member(dice, in_python.get(name)) for name, each in members.items()},
    )
    for name in "net0", "net1":
        slow_down(served[name], random.Random(seed))

    models, answered = members | graphs, 0
    for name, inputs, outputs, left, heard in served.on_loop(crowd(served, models, dice)).result():
        assert len(heard) == 1 or (left and not heard)
        try:
            made = models[name].evaluate(inputs, outputs)
            expected = [made[each].tolist() for each in outputs]
        except BadRequestError:
            expected = BadRequestError
        for result in heard:
            answered += not isinstance(result, ServingError)
            if expected is BadRequestError:
                assert isinstance(result, BadRequestError)
            else:
                assert [array.tolist() for array in result] == expected
    assert answered > CALLERS // 4
