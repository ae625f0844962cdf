"""Prints a report on each image file, through an unmodified Triton client."""

import argparse
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="+", type=Path)
parser.add_argument("--url", default="127.0.0.1:8001")
arguments = parser.parse_args()

files = np.array([path.read_bytes() for path in arguments.files], object)
image = triton.InferInput("image", [len(files)], "BYTES").set_data_from_numpy(files)
result = triton.InferenceServerClient(arguments.url).infer("describe", [image])
for report in result.as_numpy("report"):
    print(report.decode())
