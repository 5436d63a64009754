"""The sampler that runs in this process: one engine, with a runner for each kind of device or model."""
