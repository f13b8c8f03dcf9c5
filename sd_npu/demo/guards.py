"""Stands between a visitor's request and Gradio, which would read any path or URL in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.utils import get_upload_folder
from gradio_client.utils import is_file_obj, traverse
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ..errors import Error, OptionError
from ..server.http.origins import OriginPolicy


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
        raise OptionError("the image must be uploaded: paths and URLs are not read")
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


class Guards:
    """Refuses other web pages, and paths that hold a URL: Gradio's file route would fetch any public one, and relay it.

    A login is a cookie, which a browser also sends for a page on another port. So origins are always checked.
    """

    def __init__(self, app: ASGIApp, policy: OriginPolicy) -> None:
        self._app, self._policy = app, policy

    def _refusal(self, scope: Scope) -> str | None:
        if "://" in scope["path"]:
            return "URLs are not read"
        headers = Headers(scope=scope)
        return self._policy.refusal(headers.get("host"), headers.get("origin"), has_pages=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        why = None if scope["type"] == "lifespan" else self._refusal(scope)
        await (self._app if why is None else PlainTextResponse(why, 403))(scope, receive, send)
