"""Hides the progress bars that Hugging Face's libraries draw while they download, load and save."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from types import ModuleType

import transformers


@contextmanager
def library_bars(level: str) -> Iterator[None]:
    """Hide the bars inside this block if the log's `level` is above info."""
    with ExitStack() as restore:
        if level not in ("debug", "info"):
            for module in _logging_modules():
                if module.is_progress_bar_enabled():
                    restore.callback(module.enable_progress_bar)
                    module.disable_progress_bar()
        yield


def _logging_modules() -> list[ModuleType]:
    """Return the modules that switch the bars on and off. That of transformers also switches the Hub's bars."""
    modules = [transformers.logging]
    if find_spec("datasets"):
        import datasets

        modules.append(datasets.logging)
    return modules
