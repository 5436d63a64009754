"""Says which of the `--data.*` options `treadle predict` takes. This module imports nothing heavy."""

CLASSIFIER_DATA_FLAGS = ("max_length", "cache", "cache_gb")  # A reward model has no use for these.
DATA_FLAGS = (
    *("text_field", "prompt_field", "response_field", "context_field", "ignore_columns", "system"),
    *("encoding", "skip_bad_rows", *CLASSIFIER_DATA_FLAGS),
)
