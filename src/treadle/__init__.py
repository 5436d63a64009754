"""treadle trains language models. Only the names in `__all__` are public, and `__init__.pyi` lists them."""

import ast
from importlib import import_module, resources
from typing import Any


def _read_public_names() -> dict[str, str]:
    """Return the module that defines each public name, as the imports in `__init__.pyi` give it."""
    stub = resources.files(__name__).joinpath("__init__.pyi").read_text()
    modules = {}
    for statement in ast.parse(stub).body:
        if isinstance(statement, ast.ImportFrom):
            for alias in statement.names:
                modules[alias.name] = f"treadle.{statement.module}"
    return modules


_MODULE_OF = _read_public_names()
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    """Import a public name on its first use, so that the command starts without torch."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
