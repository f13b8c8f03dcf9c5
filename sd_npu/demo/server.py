"""Joins the page to the studio, and serves it."""

import asyncio
import functools
import inspect
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import gradio as gr

from ..devices.choice import device_name, dtype_name
from ..diagnostics.doctor.findings import probe
from ..diagnostics.doctor.privacy import scrubbed
from ..diagnostics.doctor.settings import examine_all
from ..errors import Error, one_line
from ..serving.drawing import side_by_side
from ..serving.pictures import encode
from . import views
from .form import CHOICES, MAX_UPLOAD_MB, Form
from .guards import NO_RELAY, as_messages, default_missing_fields, refuse_all_but_uploads, uploaded
from .page import lay_out
from .snippet import Loaded, snippet
from .studio import Comparison, Job, StoppedError, Studio

_FILES_KEPT_S = 3600
_FONTS: Any = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}  # none is fetched
# Gradio cannot disable one choice of several.
_DISABLE = """<script>new MutationObserver(() => %s.forEach((selector) =>
  document.querySelector(selector)?.toggleAttribute("disabled", true)
)).observe(document, {childList: true, subtree: true})</script>"""


def _taking(names: list[str], handler: Callable[..., Any]) -> Callable[..., Any]:
    """`handler`, with these parameters after its own. Gradio names an endpoint's after its function's."""
    own = [x for x in inspect.signature(handler).parameters.values() if x.kind is not x.VAR_POSITIONAL]
    fields = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in names]
    handler.__signature__ = inspect.Signature([*own, *fields])  # type: ignore[attr-defined]
    return handler


def _video_file(comparison: Comparison, player: gr.Video, fps: int) -> str:
    ours = comparison.ours.drawing
    content = encode(side_by_side(comparison.stock.drawing, ours), ".mp4", fps, ours.audio)
    with tempfile.NamedTemporaryFile(suffix=".mp4") as file:
        file.write(content)
        file.flush()
        return str(player.move_resource_to_block_cache(file.name))


async def _outcome(studio: Studio, job: Job) -> Any:
    """Shows the job's progress, and returns its result. None if it was stopped."""
    progress = gr.Progress()
    try:
        while not job.result.done():
            stage = job.stage or f"Waiting: {studio.ahead_of(job)} ahead of you"
            progress(job.done, "Stopping after this step" if job.is_stopped else stage)
            await asyncio.sleep(0.2)
    finally:  # the visitor may have gone
        studio.stop(lambda other: other is job)
    return None if job.result.cancelled() or isinstance(job.result.exception(), StoppedError) else job.result.result()


def _build(form: Form, loaded: Loaded, studio: Studio) -> gr.Blocks:
    measured_on = f"{device_name(loaded.device)} in {dtype_name(loaded.dtype)}"
    names = list(form.defaults)

    def present(comparison: Comparison) -> tuple[Any, ...]:
        figures, (difference, label) = views.figures_of(comparison, measured_on), views.difference_map(comparison)
        if form.is_video:
            pictures: Any = _video_file(comparison, page.pictures, form.source.fps)
        else:
            pictures = tuple(run.drawing.frames()[0] for run in (comparison.stock, comparison.ours))
        shown = views.tiles(figures), views.step_plot(figures), str(comparison.report)
        return pictures, figures, gr.update(value=difference, label=label), *shown

    async def compare(request: gr.Request, *values: Any) -> Any:
        given = dict(zip(names, values, strict=True))
        with as_messages():
            order = await asyncio.to_thread(form.read, given, uploaded(given.get("picture")))
            shown = await _outcome(studio, studio.submit(order, request.session_hash, present))
        if shown is None:
            raise gr.Error("The request was stopped.", title="Stopped", duration=4, print_exception=False)
        return shown

    def python(*values: Any) -> str:
        given = dict(zip(names, values, strict=True))
        try:
            return snippet(form, loaded, form.read(given, None, is_for_code=True), bool(given.get("picture")))
        except Error as error:
            return f"# {one_line(error)}"

    def stop(request: gr.Request) -> None:
        studio.stop(lambda job: job.visitor == request.session_hash)

    @functools.cache
    def findings() -> Any:
        return studio.in_turn(lambda: [scrubbed(asdict(x), "detail", "fix") for x in examine_all(probe())])

    async def doctor() -> str:
        return views.findings_table(await asyncio.shield(asyncio.wrap_future(findings())))

    with gr.Blocks(title="sd_npu", analytics_enabled=False, delete_cache=(_FILES_KEPT_S // 4, _FILES_KEPT_S)) as app:
        page = lay_out(form, measured_on, studio.max_queue)
        # The studio has the queue, so that a place in it is kept until the pipeline is really free.
        unchecked: Any = {"inputs": list(page.fields.values()), "preprocess": False, "concurrency_limit": None}
        outputs = [page.pictures, page.figures, page.difference, page.tiles, page.plot, page.report]
        asked = [page.go.click, *([page.fields["prompt"].submit] if "prompt" in page.fields else [])]
        gr.on(asked, _taking(names, compare), outputs=outputs, show_progress_on=page.pictures, **unchecked)
        changed = [app.load, *(field.change for field in page.fields.values())]
        quietly: Any = {"show_progress": "hidden", "trigger_mode": "always_last", "queue": False}
        gr.on(changed, _taking(names, python), outputs=page.code, **unchecked, **quietly)
        page.stop.click(stop, **quietly)
        app.unload(stop)
        page.doctor_tab.select(doctor, outputs=page.doctor, concurrency_limit=None, show_progress="hidden")
    refuse_all_but_uploads(app)
    default_missing_fields(app)
    return app.queue(max_size=4 * studio.max_queue + 16)


def _theme() -> Any:
    theme = gr.themes.Default(primary_hue="indigo", neutral_hue="slate", radius_size="lg", **_FONTS)
    return theme.set(body_text_color_subdued="*neutral_500", button_primary_background_fill="*primary_600")


@contextmanager
def serving(
    form: Form, loaded: Loaded, studio: Studio, host: str, port: int | None, auth: tuple[str, str] | None = None
) -> Iterator[str]:
    """Serves the page, and yields its address."""
    app = _build(form, loaded, studio)
    barred = [f'#{name} input[value="{value}"]' for name, value in form.obstacles if name in CHOICES]
    try:
        _, address, _ = app.launch(
            server_name=host,
            server_port=port,
            auth=auth,
            share=False,
            ssr_mode=False,
            mcp_server=False,
            enable_monitoring=False,
            run_history=False,
            app_kwargs={"middleware": [NO_RELAY]},
            max_file_size=MAX_UPLOAD_MB * 10**6,
            max_threads=studio.max_queue + 24,
            prevent_thread_lock=True,
            quiet=True,
            footer_links=["api"],
            theme=_theme(),
            css_paths=Path(__file__).with_name("style.css"),
            head=_DISABLE % json.dumps(barred),
        )
    except OSError as error:
        raise Error(f"cannot listen on {host}: {one_line(error)}") from error
    try:
        yield address
    finally:
        studio.close()
        app.close(verbose=False)
