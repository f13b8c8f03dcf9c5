"""What `debug=` writes: a folder for each graph."""

import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.fx import GraphModule


class Dump:
    """Writes one graph's dumps and debug log to a folder of its own. With no `root` it does nothing."""

    def __init__(self, root: str | None, label: str) -> None:
        self.folder = None
        if root is not None:  # a fresh name, since ranks and restarts may share the root
            Path(root).mkdir(parents=True, exist_ok=True)
            self.folder = Path(tempfile.mkdtemp(prefix=re.sub(r"\W+", "-", label)[:80] + "-", dir=root))

    def graph(self, name: str, graph: GraphModule) -> None:
        if self.folder is not None:
            (self.folder / f"{name}.txt").write_text(graph.print_readable(print_output=False), encoding="utf-8")

    def log(self, line: str) -> None:
        if self.folder is not None:
            with (self.folder / "debug.log").open("a", encoding="utf-8") as file:
                print(line, file=file)

    @contextmanager
    def listening_to(self, logger: logging.Logger) -> Iterator[None]:
        """Sends a vendor's debug log to the dump's file, and not to the terminal."""
        if self.folder is None:
            yield
            return
        handler = logging.FileHandler(self.folder / "debug.log", encoding="utf-8")
        before = logger.level, logger.handlers, logger.propagate
        logger.setLevel(logging.DEBUG)
        logger.handlers, logger.propagate = [handler], False
        try:
            yield
        finally:
            level, logger.handlers, logger.propagate = before
            logger.setLevel(level)
            handler.close()
