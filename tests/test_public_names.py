"""What released programs are written against. Lines may be added to public_names.txt; none may change or go."""

import inspect
import typing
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


def choices_in(hint):
    if typing.get_origin(hint) is typing.Literal:
        return typing.get_args(hint)
    return [choice for part in typing.get_args(hint) for choice in choices_in(part)]


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        hints = typing.get_type_hints(inspect.unwrap(command.callback))
        for parameter in command.params:
            yield " ".join(["sd-npu", name, *parameter.opts, *parameter.secondary_opts])
            flag = f"sd-npu {name} {parameter.opts[0]}"
            yield from () if parameter.required else [f"{flag} defaults to {parameter.default}"]
            yield from (f"{flag} takes {choice}" for choice in choices_in(hints[parameter.name]))


def choices():
    for function in (sd_npu.accelerate, sd_npu.compile, sd_npu.export, sd_npu.ops.rope, sd_npu.ops.gelu):
        for name, hint in typing.get_type_hints(function).items():
            yield from (f"{function.__name__}({name}=) takes {choice!r}" for choice in choices_in(hint))


def test_the_public_names_signatures_flags_choices_and_defaults():
    pinned = Path(__file__).with_name("public_names.txt").read_text(encoding="utf-8").splitlines()
    assert sorted([*python_names(sd_npu), *flags(), *choices()]) == pinned
