"""Episodes, samplers, rewards and replay."""
