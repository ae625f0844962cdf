"""The server that runs in model pods and behind `batchyard serve`."""
