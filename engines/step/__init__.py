"""One step: the model input, the runner, the sampler and output processing."""
