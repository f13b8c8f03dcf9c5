import copy
from dataclasses import replace

import diffusers
import pytest
import torch

import sd_npu
from sd_npu import Parallel, Sparse
from sd_npu.features.sparse import feature
from sd_npu.ops.sparse.kernels import SparseKernels
from tests import models, other_models
from tests.loras import make_lora
from tests.models import accelerate, denoise, error, make_inputs, make_model, make_pipeline, run, summary
from tests.operators import noise
from tests.ranks import on_ranks

FIXED = Sparse(tolerance=None, dense_tokens=0)
GUARDED = Sparse(tolerance=0, dense_tokens=0)  # which keeps every block, through the sparse kernel
LARGE = {"rows": 22, "columns": 24}
VIDEO = {"height": 256, "width": 256, "num_frames": 5}


@pytest.fixture
def images(monkeypatch):
    """The places of the image's queries and keys, in each sparse call."""
    seen, attend = [], feature.sparse_attention

    def spy(*arguments):
        tokens = arguments[5]
        seen.append([x[: tokens.image].tolist() for x in (tokens.queries, tokens.keys)])
        return attend(*arguments)

    monkeypatch.setattr(feature, "sparse_attention", spy)
    return seen


@pytest.mark.parametrize(
    ("family", "calls", "first", "tokens"),
    [("wan", 2, 0, 1056), ("flux", 4, 7, 528), ("sd3.5", 4, 0, 528), ("qwen-image", 2, 7, 528)],
)
def test_a_family_is_sparse_on_its_image_alone(images, family, calls, first, tokens):
    model, stock = models.make_pair(family, attention=FIXED)
    inputs = make_inputs(stock, batch=2, **LARGE)  # for Qwen-Image, with a padded prompt
    assert 1e-4 < error(first_result := run(model, inputs), run(stock, inputs)) < 0.3
    assert images == [[list(range(first, first + tokens))] * 2] * calls
    assert torch.equal(run(model, inputs), first_result)  # so the check's dense result was not used
    report = summary(model)
    assert all(x["checked"] for x in report["blocks"])
    assert report["attention"] == {
        "density": pytest.approx(0.29, abs=0.04),
        "error": None,
        "sparse_calls": calls,
        "dense_calls": 0,
    }
    assert error(run(accelerate(model, attention=GUARDED), inputs), run(stock, inputs)) < 1e-5
    assert summary(model)["attention"]["density"] == 1


@pytest.mark.parametrize(
    ("name", "latent", "image"),
    [("HunyuanVideo", (16, 2, 32, 32), range(7, 512)), ("PixArt", (4, 32, 64), range(512))],
)
def test_a_model_with_no_family(images, name, latent, image):
    stock, inputs = other_models.make(name)
    inputs["hidden_states"] = torch.randn(
        len(inputs["hidden_states"]), *latent, generator=torch.Generator().manual_seed(0)
    ).to(stock.device)
    model = accelerate(copy.deepcopy(stock), attention=FIXED)
    assert 1e-5 < error(run(model, inputs), run(stock, inputs)) < 0.3
    assert images[0] == [list(image)] * 2
    assert all(x["checked"] for x in summary(model)["blocks"])
    assert error(run(accelerate(model, attention=GUARDED), inputs), run(stock, inputs)) < 1e-5


def test_a_short_sequence_stays_dense_and_the_report_says_why():
    model, stock = models.make_pair("wan", attention="sparse")
    models.assert_as_accurate_as_stock(model, stock, **LARGE)
    assert summary(model)["attention"] == {"density": 1, "error": None, "sparse_calls": 0, "dense_calls": 2}
    assert "tokens of the image, where these kernels would be no faster" in str(sd_npu.report(model))
    run(accelerate(model, attention=Sparse(density=0.9)))
    assert "no faster at a density above" in str(sd_npu.report(model))
    assert summary(accelerate(model))["attention"] is None


@pytest.mark.parametrize(
    ("rows", "why"), [(slice(None), "a mask for each query"), (slice(500, 501), "covers tokens of the image")]
)
def test_a_mask_that_the_kernels_cannot_take_stays_dense(rows, why):
    model, stock = models.make_pair("flux", attention=FIXED)
    inputs, mask = make_inputs(stock, **LARGE), torch.ones(1, 1, 535, 535, device=stock.device).tril().bool()
    inputs["joint_attention_kwargs"] = {"attention_mask": mask[:, :, rows]}
    assert error(run(model, inputs), run(stock, inputs)) < 1e-5
    assert why in str(sd_npu.report(model))


def test_two_padded_prompts_are_both_text():
    text = {"text_embed_dim": 32, "text_embed_2_dim": 32, "num_refiner_layers": 1, "rope_axes_dim": (16, 16)}
    config = other_models.ONE_OF_EACH | text | {"in_channels": 4, "out_channels": 4}
    stock, real = (
        models.randomise(diffusers.HunyuanImageTransformer2DModel(**config)),
        torch.arange(40).to(models.DEVICE) < 3,
    )
    inputs = {"hidden_states": noise(1, 4, 32, 32), "timestep": noise(1).abs()}
    inputs |= {f"encoder_hidden_states{x}": noise(1, 40, 32) for x in ("", "_2")}
    inputs |= {f"encoder_attention_mask{x}": real[None] for x in ("", "_2")}
    model = accelerate(copy.deepcopy(stock), attention=GUARDED)
    assert error(run(model, inputs), run(stock, inputs)) < 1e-5
    assert summary(model)["attention"]["sparse_calls"] == 2


@pytest.mark.inductor
def test_early_steps_are_dense_and_one_graph_serves_all():
    pipe, request = (
        accelerate(make_pipeline("wan"), compile=True, attention=FIXED),
        {"num_inference_steps": 6, "guidance_scale": 1},
    )
    first, stock, second = (denoise(x, **VIDEO, **request) for x in (pipe, make_pipeline("wan"), pipe))
    assert [error(*pair) > 1e-4 for pair in zip(first, stock, strict=True)] == [False] * 2 + [True] * 4
    assert torch.equal(first, second)
    report = summary(pipe)
    assert (report["compiles"], report["blocks"][0]["graph"]) == (1, "inductor")
    assert (report["attention"]["dense_calls"], report["attention"]["sparse_calls"]) == (4, 8)


@pytest.mark.parametrize("options", [{}, {"memory": "auto"}], ids=str)
def test_each_layer_and_branch_reuses_its_own_selection_and_no_request_anothers(options, monkeypatch):
    calls, attend = [], feature.sparse_attention

    def spy(*arguments):
        calls.append((arguments[-1], (attended := attend(*arguments)).selections))
        return attended

    monkeypatch.setattr(feature, "sparse_attention", spy)
    pipe = accelerate(make_pipeline("wan"), attention=replace(FIXED, reuse=0.4), **options)
    first = denoise(pipe, **VIDEO, num_inference_steps=5, guidance_scale=2)
    assert [bool(earlier) for earlier, _ in calls] == ([False] * 4 + [True] * 4) * 2
    for index in (*range(4, 8), *range(12, 16)):
        assert all(map(torch.equal, calls[index][0][0], (x.cpu() for x in calls[index - 4][1][0])))
    assert torch.equal(denoise(pipe, **VIDEO, num_inference_steps=5, guidance_scale=2), first)


def test_with_the_cache_int8_and_a_lora():
    def generate(**options):
        pipe = make_pipeline("wan")
        pipe.load_lora_weights(make_lora(pipe.transformer, 0))
        with torch.inference_mode():
            return denoise(
                accelerate(pipe, cache=models.STEADY, quantize="int8", **options), **VIDEO, num_inference_steps=12
            ), summary(pipe)

    (got, report), (want, _) = generate(attention=FIXED), generate()
    assert 0 < error(got, want) < 0.2
    assert report["cache"]["skipped"] == 6
    assert report["attention"]["density"] == 0.25
    assert not report["fallbacks"]


@pytest.mark.cpu_only
@pytest.mark.parametrize("family", ["wan", "qwen-image"])
def test_ulysses_takes_the_same_tokens_for_the_image(family):
    stock = make_model(family)
    inputs = make_inputs(stock, batch=2, rows=17, columns=31)  # so that the pieces are padded
    alone, want = run(accelerate(copy.deepcopy(stock), attention=FIXED), inputs), run(stock, inputs)

    def work(rank):
        model = accelerate(copy.deepcopy(stock), attention=FIXED, parallel=Parallel(2))
        assert error(run(model, inputs), alone) < 0.1 * error(alone, want)
        return summary(model)["attention"]["sparse_calls"]

    assert on_ranks(2, work) == [2, 2]


def test_a_wrong_kernel_raises(monkeypatch):
    class Wrong(SparseKernels):
        def block_attention(self, blocks, scale):
            return super().block_attention(blocks._replace(kept=~blocks.kept), scale)

    monkeypatch.setattr(feature, "select_sparse_kernels", lambda *_: Wrong())
    model = accelerate(make_model("wan"), attention=FIXED)
    with pytest.raises(sd_npu.VerificationError, match="Sparse attention failed the first-call check"):
        run(model, make_inputs(model, **LARGE))


def test_what_cannot_work_is_refused():
    for name, value in {"density": 0, "tolerance": -1, "dense": 2, "dense_tokens": "all", "reuse": 2}.items():
        with pytest.raises(sd_npu.OptionError, match=name):
            Sparse(**{name: value})
    for options, cause in (
        ({"attention": "radial"}, "'dense', 'sparse'"),
        ({"attention": "sparse", "graph": "ge"}, "cannot hold"),
    ):
        with pytest.raises(sd_npu.OptionError, match=cause):
            sd_npu.accelerate(make_model("wan"), **options)
    with pytest.raises(sd_npu.UnsupportedError, match="needs blocks"):
        accelerate(models.make_vae("kl"), attention="sparse")
