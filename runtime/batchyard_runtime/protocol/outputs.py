"""The outputs that a request asks for: as they are, or as their best classes."""

from dataclasses import dataclass

import numpy as np

from batchyard_api import shapes
from batchyard_api.problems import show
from batchyard_runtime.errors import BadRequestError
from batchyard_runtime.model import Model
from batchyard_runtime.tensors import Array

NO_SHARED_MEMORY = "shared memory is not supported: send and receive tensors in the request itself"


@dataclass(frozen=True, slots=True)
class Wanted:
    name: str
    datatype: str
    """On the wire, where classes are BYTES."""
    classes: int
    labels: list[bytes]
    batched: bool

    def best_classes(self, array: Array) -> Array:
        """For each row, the highest scores as `score:index` or `score:index:label`."""
        count = len(array) if self.batched and array.ndim else 1
        rows = array.reshape(count, -1 if array.size else 0)
        scores = rows.astype(np.float64)
        best = np.argsort(-scores, axis=1, kind="stable")[:, : self.classes]
        style = "d" if array.dtype.kind in "iu" else "f"
        values = rows if style == "d" else scores
        texts = np.empty(best.shape, object)
        for (row, place), index in np.ndenumerate(best):
            label = self.labels[index] if index < len(self.labels) else b""
            text = f"{values[row, index]:{style}}:{index}".encode()
            texts[row, place] = text + b":" + label if label else text
        return texts if self.batched else texts.reshape(-1)


def wanted(model: Model, name: str, classes: int) -> Wanted:
    tensor = model.outputs[name]
    if classes < 0 or (classes and tensor.datatype in ("BYTES", "BOOL")):
        raise BadRequestError(
            f"output {show(name)} ({tensor.datatype}) is asked for with classification {classes}: "
            "that takes a count above 0, and an output that holds scores"
        )
    batched = bool(model.spec.batching and tensor.shape) and shapes.is_free(tensor.shape[0])
    datatype = "BYTES" if classes else tensor.datatype
    return Wanted(name, datatype, classes, model.labels.get(name, []), batched)
