"""Triton model repositories: one translation into InferenceModels, to serve, check or keep."""
