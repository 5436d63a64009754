"""The trainer, its state, cadences, callbacks, evaluation and checkpoints."""
