"""`module:callable`: a user's own model with an example call."""

import importlib
import os
import sys
from typing import Any

from ..errors import OptionError, one_line


def load_example(name: str) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """Imports and calls `module:callable`, and returns the model, its args and its kwargs.

    The callable returns (model, args), (model, kwargs) or (model, args, kwargs).
    """
    module_name, _, attribute = name.rpartition(":")
    sys.path.insert(0, os.getcwd())  # as `python -m` would
    try:
        build = getattr(importlib.import_module(module_name.removesuffix(".py")), attribute)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise OptionError(f"cannot import {name}: {one_line(error)}") from error
    match build():
        case (model, tuple() | list() as args, dict() as kwargs) if callable(model):
            return model, tuple(args), kwargs
        case (model, tuple() | list() as args) if callable(model):
            return model, tuple(args), {}
        case (model, dict() as kwargs) if callable(model):
            return model, (), kwargs
    raise OptionError(f"{name} must return (model, args), (model, kwargs) or (model, args, kwargs)")
