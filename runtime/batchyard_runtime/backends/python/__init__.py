"""Python models, under Triton's contract, in supervised worker processes."""
