"""The Kubernetes operator: admission, and reconciling InferenceModels into pods."""
