# The Python models of describe.yaml.
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata: {name: decode}
spec:
  format: python
  source: {uri: decode.py}
  inputs: [{name: image, datatype: BYTES, shape: [batch]}]
  outputs:
    - {name: small, datatype: FP32, shape: [batch, 3, 32, 32]}
    - {name: large, datatype: FP32, shape: [batch, 3, 64, 64]}
    - {name: size, datatype: INT32, shape: [batch, 2]}
  batching: {maxSize: 32}
  instances: 2
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata: {name: scene}
spec:
  format: python
  source: {uri: scene.py}
  inputs: [{name: pixels, datatype: FP32, shape: [batch, 3, 64, 64]}]
  outputs: [{name: scores, datatype: FP32, shape: [batch, 3]}]
  batching: {maxSize: 32}
  calls: [terrain]
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata: {name: report}
spec:
  format: python
  source: {uri: report.py}
  inputs:
    - {name: size, datatype: INT32, shape: [batch, 2]}
    - {name: hue, datatype: FP32, shape: [batch, 3]}
    - {name: warmth, datatype: FP32, shape: [batch, 2]}
    - {name: exposure, datatype: FP32, shape: [batch, 2]}
    - {name: lit-from, datatype: FP32, shape: [batch, 2]}
    - {name: lit-side, datatype: FP32, shape: [batch, 2]}
    - {name: lit-part, datatype: FP32, shape: [batch, 2]}
    - {name: scene, datatype: FP32, shape: [batch, 3]}
  outputs: [{name: report, datatype: BYTES, shape: [batch]}]
  batching: {maxSize: 32}
