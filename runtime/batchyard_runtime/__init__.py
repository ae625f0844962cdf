"""The server that runs in model pods and behind `batchyard serve`.

bytes -> transports -> protocol -> layout -> scheduling -> backends, and back again.
"""

import os

# ONNX Runtime's official builds report usage to Microsoft unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
