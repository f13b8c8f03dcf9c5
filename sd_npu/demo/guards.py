"""Stands between a visitor's request and Gradio, which would read any path or URL in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.utils import get_upload_folder
from gradio_client.utils import is_file_obj, traverse
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse

from ..errors import Error, OptionError


@contextmanager
def as_messages() -> Iterator[None]:
    try:
        yield
    except Error as error:  # Gradio shows a message as HTML
        raise gr.Error(escape(str(error), quote=False), title="Refused", print_exception=False) from None


def uploaded(payload: Any) -> Path | None:
    if payload is None:
        return None
    name = payload.get("path") if isinstance(payload, dict) else None
    path = Path(name).resolve() if isinstance(name, str) and "\0" not in name else None
    if path is None or not path.is_relative_to(Path(get_upload_folder()).resolve()):
        raise OptionError("the picture must be uploaded: paths and URLs are not read")
    return path


def refuse_all_but_uploads(app: gr.Blocks) -> None:
    """Makes the app refuse any file input that is not an upload.

    Gradio would fetch any public URL that is given as a file, in any field and before any code of ours runs.
    """
    preprocess = app.preprocess_data

    async def guarded(handler: Any, inputs: list[Any], *rest: Any, **options: Any) -> Any:
        with as_messages():
            traverse(inputs, uploaded, is_file_obj)
        return await preprocess(handler, inputs, *rest, **options)

    app.preprocess_data = guarded


def default_missing_fields(app: gr.Blocks) -> None:
    """Makes the app fill in defaults for the trailing fields that a request leaves out.

    Fields are added at the end, so a program that posts an earlier release's list of them keeps working.
    """
    preprocess = app.preprocess_data

    async def filled(handler: Any, inputs: list[Any], *rest: Any, **options: Any) -> Any:
        return await preprocess(handler, [*inputs, *(x.value for x in handler.inputs[len(inputs) :])], *rest, **options)

    app.preprocess_data = filled


def _without_relay(app: Any) -> Any:
    """Wraps an ASGI app to refuse paths that hold a URL.

    Gradio's file route would fetch any public one, and relay it.
    """

    async def serve(scope: Any, receive: Any, send: Any) -> None:
        names_a_url = scope["type"] == "http" and "://" in scope["path"]
        await (PlainTextResponse("URLs are not read", 403) if names_a_url else app)(scope, receive, send)

    return serve


NO_RELAY = Middleware(_without_relay)
