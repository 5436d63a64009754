"""One update: schedules, optimizers, learning rates and precision."""
