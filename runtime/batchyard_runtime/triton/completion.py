"""Triton's auto-complete: what a config leaves out, from the model file."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from google.protobuf import json_format

from batchyard_api import shapes
from batchyard_api.datatypes import DATATYPES
from batchyard_api.problems import Problem, printable, show
from batchyard_api.signature import Port, Signature
from batchyard_runtime import config_json, model_config
from batchyard_runtime.triton import placement, tensors
from batchyard_runtime.triton.pbtxt import Config

_SET_BY_CODE = ("max_batch_size", "input", "output", "dynamic_batching", "model_transaction_policy")


def from_graph(config: Config, graph: Signature, batch_size: int) -> Iterator[Problem]:
    """Fill an empty list of tensors. `batch_size` is for a config that states none."""
    if config.input and config.output:
        return
    derived = {name for each in config.batch_input for name in each.target_name}
    sent = {n: port for n, port in graph.inputs.items() if not (port.has_default or n in derived)}
    if not config.max_batch_size and _can_batch(config, sent, graph.outputs):
        config.max_batch_size = batch_size
    if config.max_batch_size > 1 and not config.WhichOneof("scheduling_choice"):
        config.dynamic_batching.SetInParent()
    for side, ports in ("input", sent), ("output", graph.outputs):
        for name, port in ports.items() if not getattr(config, side) else ():
            if port.shape is None or port.datatype not in DATATYPES:
                what = "of an unknown rank" if port.datatype in DATATYPES else port.datatype
                found = f"none, and {show(name)} in the model file is {what}"
                yield Problem((side,), found, f"each {side} written out", "list them in the config")
                continue
            dims = model_config.dims(port.shape[1:] if config.max_batch_size else port.shape)
            datatype = model_config.data_type(port.datatype)
            tensor = getattr(config, side).add(name=name, data_type=datatype, dims=dims or [1])
            if not dims and config.max_batch_size:
                tensor.reshape.SetInParent()


def _can_batch(config: Config, inputs: Mapping[str, Port], outputs: Mapping[str, Port]) -> bool:
    ports = {"input": inputs, "output": outputs}
    for (side, _), tensor in tensors.each(config):
        # Dims that are the whole shape already leave no room for a batch axis.
        port = ports[str(side)].get(tensor.name)
        if port and len(port.shape or []) == len(tensors.inner_dims(tensor)):
            return False
    every = (*inputs.values(), *outputs.values())
    return all(port.shape and shapes.is_free(port.shape[0]) for port in every)


def from_code(
    config: Config, file: Path, folder: Path, *, never_batch: bool, auto_takes_gpu: bool
) -> Iterator[Problem]:
    """Run the model's `auto_complete_config`, if it has one. Raises a LoadError."""
    from batchyard_runtime.backends import cuda
    from batchyard_runtime.backends.python import auto_complete

    on_gpu = placement.wants_gpu(config, auto_takes_gpu=auto_takes_gpu and not cuda.obstacle(1))
    given = config_json.shown(config, folder.name, gpus=int(on_gpu))
    completed = auto_complete.complete(file, folder, given)
    if completed is None:
        return
    if never_batch and (size := completed.pop("max_batch_size", 0)):
        found = f"0, which stays although auto_complete_config sets {size}"
        fix = "remove it to let the code decide"
        yield Problem(("max_batch_size",), found, "the two to agree", fix, warning=True)
    # Defaults that the code left alone must not pass for the user's wishes.
    changed = [key for key in _SET_BY_CODE if key in completed and completed[key] != given.get(key)]
    try:
        json_format.ParseDict({key: completed[key] for key in changed}, config)
    except json_format.ParseError as error:
        found = f"that auto_complete_config made an invalid config: {printable(str(error)[:300])}"
        yield Problem((), found, "names, types and dims as in config.pbtxt", "correct the code")
