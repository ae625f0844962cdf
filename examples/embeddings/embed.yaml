# Text in, embeddings out. The middle step is the encoder of ../minilm:
#
#   batchyard serve examples/embeddings examples/minilm
#   curl http://127.0.0.1:8000/v2/models/embed/infer -d \
#     '{"inputs": [{"name": "text", "datatype": "BYTES", "shape": [2], "data": ["A cat", "A dog"]}]}'
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata:
  name: embed
spec:
  format: ensemble
  inputs:
    - {name: text, datatype: BYTES, shape: [batch]}
  outputs:
    - {name: embedding, datatype: FP32, shape: [batch, 384]}
  batching: {maxSize: 64}
  steps: # each map reads {the member's tensor: the ensemble's tensor}
    - model: tokenizer
      inputs: {text: text}
      outputs: {ids: ids, mask: mask, types: types}
    - model: encoder
      inputs: {input_ids: ids, attention_mask: mask, token_type_ids: types}
      outputs: {last_hidden_state: states}
    - model: pooling
      inputs: {states: states, mask: mask}
      outputs: {embedding: embedding}
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata:
  name: tokenizer
spec:
  format: python
  source:
    uri: tokenizer.py
    files:
      - {path: tokenizer.json, uri: "hf://Xenova/all-MiniLM-L6-v2/tokenizer.json"}
  inputs:
    - {name: text, datatype: BYTES, shape: [batch]}
  outputs:
    - {name: ids, datatype: INT64, shape: [batch, seq]}
    - {name: mask, datatype: INT64, shape: [batch, seq]}
    - {name: types, datatype: INT64, shape: [batch, seq]}
  batching: {maxSize: 64}
---
apiVersion: batchyard.dev/v1alpha1
kind: InferenceModel
metadata:
  name: pooling
spec:
  format: python
  source:
    uri: pooling.py
  inputs:
    - {name: states, datatype: FP32, shape: [batch, seq, 384]}
    - {name: mask, datatype: INT64, shape: [batch, seq]}
  outputs:
    - {name: embedding, datatype: FP32, shape: [batch, 384]}
  batching: {maxSize: 64}
