"""Loads a Python model."""

import json
from pathlib import Path

from batchyard_api.problems import Problem
from batchyard_api.resource import Spec
from batchyard_runtime import model_config
from batchyard_runtime.backends import cuda
from batchyard_runtime.backends.python import outline
from batchyard_runtime.backends.python.supervisor import Supervisor
from batchyard_runtime.backends.python.wire import Setup
from batchyard_runtime.background import in_thread
from batchyard_runtime.catalog import Catalog
from batchyard_runtime.model import Model
from batchyard_runtime.scheduling.instances import Instances
from batchyard_runtime.settings import Settings
from batchyard_runtime.storage import Folder


def check_files(spec: Spec, folder: Folder) -> object:
    outline.check(file := folder.model(), folder.entry)
    return file


def gpu_obstacle(gpus: int) -> Problem | None:
    return cuda.obstacle(gpus)


async def start(model: Model, folder: Folder, catalog: Catalog, settings: Settings) -> Instances:
    await in_thread(lambda: check_files(model.spec, folder))
    root = await in_thread(folder.whole)
    supervisor = Supervisor(model, catalog, settings)
    await supervisor.open(_setups(model, root, root / folder.entry))
    return supervisor


def _setups(model: Model, root: Path, file: Path) -> list[Setup]:
    shared = {
        "model_config": json.dumps(model_config.of(model)),
        "model_instance_kind": "GPU" if model.gpus else "CPU",
        "model_repository": str(root),
        "model_version": model.version,
        "model_name": model.name,
    }
    own = (
        {
            "model_instance_name": f"{model.name}_0_{index}",
            "model_instance_device_id": str(index % (model.gpus or 1)),
        }
        for index in range(model.spec.instance_count)
    )
    return [Setup(str(file), str(root), shared | each) for each in own]
