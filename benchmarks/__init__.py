"""batchyard and a peer, timed in turn on the same models, core and load generator."""

import os

# ONNX Runtime, here and inside Triton, would otherwise report its use to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
