"""One package for each format. Its `loader` checks a model's files, and starts its Instances."""
