"""Keeps other libraries' progress bars and advice from burying a command's own few lines."""

import logging
import sys


def quieten_libraries() -> None:
    """Silence transformers and the hub's client, except for errors and, on a terminal, the bar of a download.

    This imports transformers, so call it only once the flags are accepted.
    """
    import huggingface_hub
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()  # this also disables the hub's bars
    if sys.stderr.isatty():
        huggingface_hub.utils.enable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
