"""batchyard and a peer, timed in turn on the same models, core and load generator."""
