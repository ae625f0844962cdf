apiVersion: v2
name: batchyard
description: A Kubernetes operator and batching runtime for ONNX models, for Triton's clients
type: application
version: 0.1.0
appVersion: 0.1.0
# The webhook's matchConditions are stable from 1.30.
kubeVersion: ">=1.30.0-0"
keywords: [inference, onnx, gpu, operator]
