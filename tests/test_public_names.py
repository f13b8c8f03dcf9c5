"""What released programs are written against. Lines may be added to public_names.txt; none may change or go."""

import inspect
from pathlib import Path

import typer

import sd_npu
from sd_npu.cli import app


def signature(function):
    whole = inspect.signature(function)
    parameters = [x.replace(annotation=x.empty) for x in whole.parameters.values()]
    return whole.replace(parameters=parameters, return_annotation=whole.empty)


def python_names(module):
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from python_names(value)
        elif inspect.isclass(value) and issubclass(value, Exception):
            yield f"{path}: {', '.join(base.__name__ for base in value.__bases__)}"
        elif value is sd_npu.Report:  # users only read one
            yield f"{path}.to_dict{signature(value.to_dict)}"
        else:
            yield f"{path}{signature(value)}" if callable(value) else path


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            yield " ".join(["sd-npu", name, *parameter.opts, *parameter.secondary_opts])


def test_the_public_names_signatures_and_flags():
    pinned = Path(__file__).with_name("public_names.txt").read_text(encoding="utf-8").splitlines()
    assert sorted([*python_names(sd_npu), *flags()]) == pinned
