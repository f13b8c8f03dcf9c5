"""What happens when diffusers changes, or other code changes it."""

import functools
import inspect
import json
import shutil
import sys
import textwrap
from pathlib import Path

import diffusers
import pytest
import torch
import typer
from diffusers.models import activations, attention, attention_processor, normalization
from diffusers.models.transformers import transformer_flux, transformer_wan

import sd_npu
from sd_npu.interop import digests
from sd_npu.models.family import load_family
from tests.models import accelerate, assert_differs, assert_same, make_model, make_pair, run, summary
from tools import upstream

INSTALLED = Path(diffusers.__file__).parent


def test_the_installed_diffusers_is_one_that_was_read(capsys):
    with pytest.raises(typer.Exit) as stopped:
        upstream.main(old=INSTALLED)
    assert stopped.value.exit_code == 0, capsys.readouterr().out


def test_the_maintainers_command_shows_a_change_and_records_it(tmp_path, capsys):
    name = "diffusers.models.normalization:AdaLayerNormZeroSingle.forward"
    (new := tmp_path / "diffusers" / "models").mkdir(parents=True)
    (new.parent / "__init__.py").write_text('__version__ = "9.0.0"')
    text = (INSTALLED / "models" / "normalization.py").read_text("utf-8")
    (new / "normalization.py").write_text(text.replace("emb.chunk(3, dim=1)", "emb.chunk(3, dim=-1)"), "utf-8")
    file = Path(shutil.copy(digests.DIGESTS_FILE, tmp_path))

    def status(**options):
        with pytest.raises(typer.Exit) as stopped:
            upstream.main(new.parent, INSTALLED, digests=file, **options)
        return stopped.value.exit_code

    assert status() == 1
    assert "+        shift_msa, scale_msa, gate_msa = emb.chunk(3, dim=-1)" in capsys.readouterr().out
    assert file.read_bytes() == digests.DIGESTS_FILE.read_bytes()
    assert (status(record=True), status()) == (0, 0)
    assert "9.0.0" in json.loads(file.read_bytes())["functions"][name].values()


def test_the_digest_ignores_wording_but_not_meaning():
    def plain():
        def f(x):
            return x + 1

        return f

    def documented():
        def f(x: int) -> int:
            """Adds one."""
            return x + 1  # that is all

        return f

    def changed():
        def f(x):
            return x - 1

        return f

    assert digests.digest(plain()) == digests.digest(documented()) != digests.digest(changed())


def halved(original):
    @functools.wraps(original)
    def changed(*args, **kwargs):
        out = original(*args, **kwargs)
        return out / 2 if isinstance(out, torch.Tensor) else tuple(x if x is None else x / 2 for x in out)

    return changed


@pytest.mark.parametrize(
    ("family", "owner", "name", "when"),
    [
        ("flux", transformer_flux.FluxTransformerBlock, "forward", "before"),
        ("flux", transformer_flux, "apply_rotary_emb", "after"),
        ("flux", normalization.AdaLayerNormZeroSingle, "forward", "after"),
        ("flux", torch.nn.Linear, "forward", "after"),
        ("sd3.5", attention_processor.JointAttnProcessor2_0, "__call__", "after"),
        pytest.param("flux", activations.GELU, "gelu", "before", marks=pytest.mark.slow),
        pytest.param("sd3.5", attention.JointTransformerBlock, "forward", "after", marks=pytest.mark.slow),
        pytest.param("sd3.5", normalization.RMSNorm, "forward", "before", marks=pytest.mark.slow),
    ],
)
def test_what_other_code_has_replaced_keeps_running_even_without_the_check(monkeypatch, family, owner, name, when):
    model, stock = make_model(family, num_layers=2), make_model(family, num_layers=2)
    unchanged = run(stock)
    if when == "after":
        run(accelerate(model, verify=False))
    monkeypatch.setattr(owner, name, halved(getattr(owner, name)))
    if when == "before":
        accelerate(model, verify=False)
    assert_differs(run(stock), unchanged)
    assert_same(run(model), run(stock))
    assert "which other code has replaced" in str(sd_npu.report(model))


@pytest.fixture
def next_release(monkeypatch, tmp_path):
    """Edits a method, as a later diffusers might."""

    def edit(cls, before, after):
        source = textwrap.dedent(inspect.getsource(cls.forward))
        assert before in source
        (file := tmp_path / "edited.py").write_text(source.replace(before, after))
        exec(compile(file.read_text(), file, "exec"), vars(sys.modules[cls.__module__]), defined := {})
        monkeypatch.setattr(cls, "forward", defined["forward"])

    return edit


def test_a_harmless_change_upstream_costs_a_check_and_a_note(next_release):
    next_release(normalization.AdaLayerNormZeroSingle, "dim=1", "dim=-1")
    model, stock = make_pair("flux", verify=False)
    assert_same(run(model), run(stock))
    result = summary(model)
    assert {group["kind"]: group["checked"] for group in result["blocks"]} == {
        "Flux double": False,
        "Flux single": True,
    }
    assert "differs from the diffusers releases" in result["notes"][0]


def test_a_change_of_meaning_upstream_is_followed_by_graph_patterns(next_release):
    next_release(normalization.AdaLayerNormZeroSingle, "(1 + scale_msa", "(2 + scale_msa")
    model, stock = make_pair("flux", verify=False)
    with pytest.warns(sd_npu.FallbackWarning, match="Flux single blocks: running by graph patterns"):
        assert_same(run(model), run(stock))
    assert (summary(model)["fusions"]["attention"], summary(model)["left_stock"]) == (4, [])


def test_a_family_that_no_longer_fits_fails_alone(monkeypatch, request):
    wan, stock = make_model("wan"), make_model("wan")
    request.addfinalizer(load_family.cache_clear)
    load_family.cache_clear()
    with monkeypatch.context() as renamed:
        renamed.delitem(sys.modules, "sd_npu.models.wan", raising=False)
        renamed.delattr(transformer_wan, "WanAttnProcessor")
        with pytest.warns(sd_npu.FallbackWarning, match="fused blocks of wan do not fit this diffusers"):
            accelerate(wan)
        assert summary(accelerate(make_model("flux")))["families"] == ["Flux"]
    assert_same(run(wan), run(stock))
    assert summary(wan)["fusions"]["attention"] == 4
