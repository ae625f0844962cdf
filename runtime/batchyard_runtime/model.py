"""One version of one model, from its manifest to a scheduler that takes requests."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path

from batchyard_api import quantities
from batchyard_api.problems import count, show
from batchyard_api.resource import InferenceModel
from batchyard_runtime import layout
from batchyard_runtime.backends import cuda, onnx_files
from batchyard_runtime.backends.onnx_session import OnnxBackend
from batchyard_runtime.errors import BadRequestError, LoadError
from batchyard_runtime.layout import Declared, Layout
from batchyard_runtime.memo import Memo
from batchyard_runtime.scheduling import rehearsal
from batchyard_runtime.scheduling.batches import Runner
from batchyard_runtime.scheduling.queue import Queue
from batchyard_runtime.scheduling.request import Call
from batchyard_runtime.scheduling.scheduler import Scheduler
from batchyard_runtime.scheduling.statistics import Statistics
from batchyard_runtime.settings import Device, Settings
from batchyard_runtime.storage import Folder

log = logging.getLogger(__name__)


class Model:
    scheduler: Scheduler
    runner: Runner
    """These two exist once the model is `loaded`."""

    def __init__(self, manifest: InferenceModel, base: Path) -> None:
        """`base` is the folder that the manifest's relative paths start from."""
        self.name = manifest.model_name
        self.spec = manifest.spec
        self.version = str(self.spec.version)
        self.outputs = {tensor.name: tensor for tensor in self.spec.outputs}
        self.labels: dict[str, list[str]] = {}
        self.queue = Queue(self.spec)
        self.statistics = Statistics()
        self.loaded = False
        self.load_seconds = 0.0
        self._base = base
        self._layouts = Memo[tuple[Declared, ...], Layout]()
        self._timeout_ns = round(quantities.seconds(self.spec.queue.timeout) * 1e9)

    def load(self, settings: Settings) -> Runner:
        """Blocks until the model is warm. Raises a LoadError."""
        began = time.monotonic()
        gpus = self._gpus(settings.device)
        files = onnx_files.gather(self.spec, Folder(self.spec.source, self._base, settings.storage))
        backend = OnnxBackend(self.spec, files, gpus, settings.storage)
        runner = Runner(self.spec, backend)
        rehearsal.rehearse(self.name, self.spec, runner)
        self.labels = files.labels
        self.load_seconds = time.monotonic() - began
        log.info(
            "%s: version %s loaded in %.2f s on %s (%s, %s a run)",
            *(self.name, self.version, self.load_seconds, backend.provider),
            *(count(self.spec.instance_count, "instance"), count(backend.threads, "thread")),
        )
        return runner

    def start(self, runner: Runner) -> None:
        """Take requests, on the running event loop."""
        self.runner = runner
        self.scheduler = Scheduler(self.spec, runner, self.queue, self.statistics)
        self.loaded = True

    def call(
        self, inputs: tuple[Declared, ...], outputs: Sequence[str], priority: int, timeout_us: int
    ) -> Call:
        """Check what a request asks for. As in the protocol, no outputs means all, and 0 unset."""
        checked = self._layouts.get(inputs) or self._layouts.keep(
            inputs, layout.check(self.spec, inputs)
        )
        asked = set()
        for name in outputs:
            if name not in self.outputs:
                raise layout.unknown_tensor("output", name, list(self.outputs))
            if name in asked:
                raise BadRequestError(f"output {show(name)} is asked for twice: ask for it once")
            asked.add(name)
        if priority < 0 or timeout_us < 0:
            raise BadRequestError("the parameters priority and timeout cannot be negative")
        lowest = self.spec.queue.priority_levels
        priority = min(priority or lowest, lowest)
        timeout = min(timeout_us * 1000 or self._timeout_ns, self._timeout_ns)
        merges = self.spec.batching and self.spec.batching.merge
        lane = f"{priority}{checked.kind if merges else ''}"
        return Call(checked, tuple(outputs or self.outputs), priority, timeout, lane)

    def _gpus(self, device: Device | None) -> int:
        if device is Device.CPU or (device is None and not self.spec.gpu):
            if self.spec.gpu:
                log.warning("%s: asks for a GPU, but --device cpu puts it on the CPU", self.name)
            return 0
        gpus = self.spec.gpu_count or 1
        obstacle = cuda.obstacle(gpus)
        if obstacle and device is not Device.AUTO:
            raise LoadError(obstacle)
        if device is Device.AUTO:
            choice = f"the CPU, having found {obstacle.found}" if obstacle else "CUDA"
            log.warning("%s: --device auto chose %s", self.name, choice)
        return 0 if obstacle else gpus
