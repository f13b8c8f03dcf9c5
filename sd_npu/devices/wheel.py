"""Reads what the installed torch_npu supports from its files. That needs neither CANN nor a card."""

import ast
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path


def _only_raises(function: ast.AST) -> bool:
    body = [x for x in getattr(function, "body", ()) if not isinstance(x, ast.Expr)]  # less docstrings and logging
    return bool(body) and isinstance(body[0], ast.Raise)


def is_stub(source: str) -> bool:
    """Whether the converter with this source does nothing but raise."""
    try:
        return any(map(_only_raises, ast.parse(source).body))
    except SyntaxError:  # a lambda's line, cut out of its statement
        return False


def _registered_for(function: ast.FunctionDef) -> Iterator[str]:
    for decorator in function.decorator_list:
        if found := re.fullmatch(r"register_fx_node_ge_converter\(torch\.ops\.([\w.]+)\)", ast.unparse(decorator)):
            yield found[1]


@dataclass(frozen=True)
class Wheel:
    """The files of an installed torch_npu. Operators are named as torch prints them: aten.add.Tensor."""

    folder: Path

    @classmethod
    def installed(cls) -> "Wheel | None":
        spec = find_spec("torch_npu")
        return cls(Path(spec.origin).parent) if spec is not None and spec.origin else None

    @functools.cached_property
    def kernels(self) -> frozenset[str] | None:
        """The operators that have an NPU kernel. None if this release does not ship the list."""
        import yaml

        listing = self.folder / "csrc" / "aten" / "npu_native_functions_by_codegen.yaml"
        if not listing.is_file():
            return None
        sections = yaml.load(listing.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        names = set()
        for section in ("supported", "autograd", "custom", "custom_autograd"):
            for entry in sections.get(section) or ():
                name = (entry if isinstance(entry, str) else entry["func"]).partition("(")[0]
                names.add(f"{'npu' if 'custom' in section else 'aten'}.{name}{'' if '.' in name else '.default'}")
        return frozenset(names)

    @functools.cached_property
    def converters(self) -> frozenset[str] | None:
        """The operators that have a GE converter which does more than raise. None if there is no TorchAir."""
        root = self.folder / "dynamo" / "torchair" / "_ge_concrete_graph" / "ge_converter"
        if not root.is_dir():
            return None
        files = (file for file in root.rglob("*.py") if "lite" not in file.relative_to(root).parts)
        trees = (ast.parse(file.read_bytes()) for file in files)
        functions = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
        return frozenset(name for x in functions if not _only_raises(x) for name in _registered_for(x))
