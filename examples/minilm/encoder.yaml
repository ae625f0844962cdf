# A text encoder from the Hugging Face Hub (90 MB). embed.py calls it.
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata:
  name: encoder
spec:
  format: onnx
  source:
    uri: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
  inputs:
    - {name: input_ids, datatype: INT64, shape: [batch, seq]}
    - {name: attention_mask, datatype: INT64, shape: [batch, seq]}
    - {name: token_type_ids, datatype: INT64, shape: [batch, seq]}
  outputs:
    - {name: last_hidden_state, datatype: FP32, shape: [batch, seq, 384]}
  maxLengths: {seq: 512}
  batching:
    maxSize: 64
    # Texts of unlike lengths share a batch. The mask is padded with 0, so the model ignores the rest.
    pad: {axis: seq, buckets: [16, 32, 64, 128]}
  resources:
    requests: {cpu: "1", memory: 1Gi}
  # gpu: {count: 1}
