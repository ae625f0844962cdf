"""Ensembles: graphs whose steps are requests to other models."""
