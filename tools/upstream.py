"""Shows how diffusers has changed the functions that fused code stands in for, and records it: `make upstream`.

Read each diff, bring the fused part in line if its meaning has changed, run the tests, and run this with --record.
"""

import ast
import difflib
import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from packaging.version import Version

from sd_npu.interop.digests import DIGESTS_FILE, digest_of_source


def source_of(package: Path, name: str) -> str | None:
    """The text of "module:function" in that copy of diffusers, which is read and never imported."""
    module, _, qualified = name.partition(":")
    file = package.parent.joinpath(*module.split(".")).with_suffix(".py")
    text = file.read_text("utf-8") if file.is_file() else ""
    node: Any = ast.parse(text)
    for part in qualified.split("."):
        node = next((x for x in getattr(node, "body", ()) if getattr(x, "name", None) == part), None)
    if node is None:
        return None
    first = min(x.lineno for x in (node, *node.decorator_list))
    return "".join(text.splitlines(keepends=True)[first - 1 : node.end_lineno])


def version_of(package: Path) -> str:
    first = next(x for x in (package / "__init__.py").read_text("utf-8").splitlines() if x.startswith("__version__"))
    return ast.literal_eval(first.partition("=")[2].strip())


def _download(release: str, folder: Path) -> Path:
    if not (folder / release).exists():
        install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", str(folder / release)]
        subprocess.run([sys.executable, "-m", "pip", *install, f"diffusers=={release}"], check=True)
    return folder / release / "diffusers"


def main(
    new: Annotated[Path | None, typer.Option(help="A `diffusers` package folder. Default: the installed one.")] = None,
    old: Annotated[Path | None, typer.Option(help="One to compare with. Default: pip gets the last recorded.")] = None,
    record: Annotated[bool, typer.Option("--record", help="Trust the new code from now on.")] = False,
    digests: Annotated[Path, typer.Option(help="The file of recorded digests.")] = DIGESTS_FILE,
) -> None:
    """Exits with 1 while any function is neither recorded nor gone."""
    new = new or Path(str(find_spec("diffusers").origin)).parent  # type: ignore[union-attr]
    content, version, changed = json.loads(digests.read_bytes()), version_of(new), 0
    with tempfile.TemporaryDirectory() as scratch:
        for name, known in content["functions"].items():
            if (source := source_of(new, name)) is None:
                print(f"{name} is not in {version}: add its new name to {digests.name}, with no digests")
            elif digest_of_source(source) not in known:
                changed += 1
                last = max((x for x in known.values() if not Version(x).is_devrelease), key=Version, default=None)
                before = last and source_of(old or _download(last, Path(scratch)), name)
                lines = (before or "").splitlines(), source.splitlines()
                print(*difflib.unified_diff(*lines, f"{name} ({last})", f"{name} ({version})", lineterm=""), sep="\n")
                known[digest_of_source(source)] = version
    print(f"{changed} of {len(content['functions'])} functions have changed in diffusers {version}")
    if changed and record:
        digests.write_text(json.dumps(content, indent=1, sort_keys=True) + "\n", "utf-8")
        print(f"Recorded them in {digests}")
    raise typer.Exit(int(changed > 0 and not record))


if __name__ == "__main__":
    typer.run(main)
