"""HTTP and gRPC servers. They move bytes; the protocol gives those their meaning."""
