"""A command that drops no value in silence, where the parser would keep only the last of a repeated flag."""

import copy
from typing import Any

from typer.core import TyperCommand

from .terminal import warn

# Whoever repeats one of these means both values. A later setting overrides an earlier one, which scripts rely on.
_INPUTS = ("prompts", "mask", "last_image", "negative_prompt")


class StrictCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        single = [x for x in self.params if x.param_type_name == "option" and not x.multiple]
        listing = copy.copy(self)
        listing.params = list(map(copy.copy, self.params))
        for parameter in listing.params:
            parameter.multiple = parameter.param_type_name == "option"
        given = listing.make_parser(ctx).parse_args(list(args))[0]
        ctx.meta["overridden"] = []
        for parameter in single:
            if len(values := list(dict.fromkeys(given.get(parameter.name, ())))) > 1:
                message = f"{parameter.opts[0]} takes one value, and was given {' and '.join(map(str, values))}"
                if parameter.name in _INPUTS:
                    ctx.fail(message)
                ctx.meta["overridden"].append(f"{message}: only {given[parameter.name][-1]} was used")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Lists the flags by group, in two columns. Rich's four columns cut flags' names short at a width of 80."""
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            title = "Arguments" if parameter.param_type_name == "argument" else "Options"
            if record := parameter.get_help_record(ctx):
                groups.setdefault(getattr(parameter, "rich_help_panel", None) or title, []).append(record)
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=24)

    def invoke(self, ctx: Any) -> Any:
        result = super().invoke(ctx)
        for message in ctx.meta["overridden"]:
            warn(message)
        return result
