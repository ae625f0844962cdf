# The ONNX models of describe.yaml. make_models.py writes their files.
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata: {name: grey}
spec:
  format: onnx
  source: {uri: models/grey.onnx}
  inputs: [{name: pixels, datatype: FP32, shape: [batch, 3, 64, 64]}]
  outputs: [{name: grey, datatype: FP32, shape: [batch, 1, 64, 64]}]
  batching: {maxSize: 32}
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata: {name: hue}
spec:
  format: onnx
  source: {uri: models/hue.onnx}
  inputs: [{name: pixels, datatype: FP32, shape: [batch, 3, 32, 32]}]
  outputs: [{name: scores, datatype: FP32, shape: [batch, 3]}]
  batching: {maxSize: 32}
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata: {name: warmth}
spec:
  format: onnx
  source: {uri: models/warmth.onnx}
  inputs: [{name: pixels, datatype: FP32, shape: [batch, 3, 32, 32]}]
  outputs: [{name: scores, datatype: FP32, shape: [batch, 2]}]
  batching: {maxSize: 32}
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata: {name: exposure}
spec:
  format: onnx
  source: {uri: models/exposure.onnx}
  inputs: [{name: pixels, datatype: FP32, shape: [batch, 3, 32, 32]}]
  outputs: [{name: scores, datatype: FP32, shape: [batch, 2]}]
  batching: {maxSize: 32}
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata: {name: lit-from}
spec:
  format: onnx
  source: {uri: models/lit-from.onnx}
  inputs: [{name: pixels, datatype: FP32, shape: [batch, 1, 64, 64]}]
  outputs: [{name: scores, datatype: FP32, shape: [batch, 2]}]
  batching: {maxSize: 32}
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata: {name: lit-side}
spec:
  format: onnx
  source: {uri: models/lit-side.onnx}
  inputs: [{name: pixels, datatype: FP32, shape: [batch, 1, 64, 64]}]
  outputs: [{name: scores, datatype: FP32, shape: [batch, 2]}]
  batching: {maxSize: 32}
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata: {name: lit-part}
spec:
  format: onnx
  source: {uri: models/lit-part.onnx}
  inputs: [{name: pixels, datatype: FP32, shape: [batch, 1, 64, 64]}]
  outputs: [{name: scores, datatype: FP32, shape: [batch, 2]}]
  batching: {maxSize: 32}
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata: {name: terrain}
spec:
  format: onnx
  source: {uri: models/terrain.onnx}
  inputs: [{name: pixels, datatype: FP32, shape: [batch, 3, 32, 32]}]
  outputs: [{name: scores, datatype: FP32, shape: [batch, 3]}]
  batching: {maxSize: 128} # scene sends four rows for each image
