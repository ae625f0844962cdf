# Reads a handwritten digit from an 8x8 image. train.py made the model.
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata:
  name: digits
spec:
  format: onnx
  source:
    # On a cluster: kubectl create configmap digits --from-file=model.onnx, and configmap://digits
    uri: model.onnx
  inputs:
    - {name: pixels, datatype: FP32, shape: [batch, 64]}
  outputs:
    - {name: digit, datatype: INT64, shape: [batch]}
    - {name: probabilities, datatype: FP32, shape: [batch, 10]}
  batching:
    maxSize: 64
