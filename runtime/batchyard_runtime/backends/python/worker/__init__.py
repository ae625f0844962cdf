"""The process that runs a model.py. Of batchyard it imports only this package and `wire`."""
