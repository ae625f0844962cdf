"""The KServe v2 protocol, with the extensions that Triton's clients rely on."""
