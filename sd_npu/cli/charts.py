"""The two images that `tune` saves."""

import io
from collections.abc import Sequence

from matplotlib.figure import Figure

from ..diagnostics.tune import UNCACHED, Trial

_SHOWN_PSNR = 70  # beyond what 8-bit pixels can tell apart
_SHEET_ROWS = 8


def _png(figure: Figure) -> bytes:
    figure.savefig(encoded := io.BytesIO(), format="png", dpi=130)
    return encoded.getvalue()


def _without_cache(trial: Trial) -> str:
    return (
        trial.name.rpartition(" + ")[0] if trial.options and trial.options.cache else trial.name.removeprefix(UNCACHED)
    ) or "fused"


def curve(trials: Sequence[Trial], min_psnr: float, device: str) -> bytes:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes, ours = figure.subplots(), sorted(trials[1:], key=lambda trial: trial.speedup)
    lines: dict[str, list[Trial]] = {}
    for trial in ours:
        lines.setdefault(_without_cache(trial), []).append(trial)
    for index, (name, line) in enumerate(sorted(lines.items())):
        speeds, colour = [trial.speedup for trial in line], f"C{index}"
        axes.plot(speeds, [min(x.psnr, _SHOWN_PSNR) for x in line], f"{colour}o-", label=f"{name}, mean")
        axes.plot(speeds, [min(x.worst_psnr, _SHOWN_PSNR) for x in line], f"{colour}v--", label="worst prompt")
    axes.axhline(min_psnr, color="grey", linestyle=":", label="--min-psnr")
    for trial in ours:
        where = trial.speedup, min(trial.psnr, _SHOWN_PSNR)
        axes.annotate(trial.name.rpartition(" + ")[2], where, xytext=(5, 5), textcoords="offset points")
    axes.set(xlabel="Speed-up over stock", ylabel=f"PSNR against stock (dB, cut off at {_SHOWN_PSNR})")
    axes.set_title(f"Measured on {device}", fontsize="medium")
    axes.margins(0.12)
    axes.legend()
    return _png(figure)


def contact_sheet(trials: Sequence[Trial]) -> bytes:
    """A PNG of the trials' images: a column for each setting, and a row for each of the first prompts."""
    rows, (_, height, width) = min(_SHEET_ROWS, len(trials[0].stills)), trials[0].stills[0].shape
    figure = Figure(figsize=(2.4 * len(trials), 2.4 * rows * height / width + 0.6), layout="constrained")
    for column, trial in zip(figure.subplots(rows, len(trials), squeeze=False).T, trials, strict=True):
        quality = "" if trial.options is None else f"{trial.speedup:.2f}x, {trial.psnr:.1f} dB"
        column[0].set_title(f"{trial.name}\n{quality}")
        for cell, still in zip(column, trial.stills, strict=False):
            cell.imshow(still.permute(1, 2, 0).clamp(0, 1).numpy())
            cell.set_axis_off()
    return _png(figure)
