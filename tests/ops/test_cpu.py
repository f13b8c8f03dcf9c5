import copy
import random

import pytest
import torch

from sd_npu.devices import cpu
from sd_npu.ops import native
from sd_npu.ops.reference import Kernels
from tests import models, operators
from tests.operators import noise, wide

pytestmark = pytest.mark.cpu_only
needs_x86 = pytest.mark.skipif(not (cpu.has_avx2_alone() or cpu.has_avx512()), reason="this CPU has no AVX2")
# bfloat16 tests avx512_bf16.cpp where the CPU can run it; everything else tests fp32.cpp.
each_native_dtype = pytest.mark.parametrize(
    "dtype", [pytest.param(dtype, marks=needs_x86, id=str(dtype)) for dtype in native.DTYPES]
)
# For the worst row. On peaked attention, torch's own is 1e-5 off in float32.
ROW_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def native_kernels(dtype):
    """Also on a CPU where torch's would be chosen."""
    return Kernels(
        "ours", "cpu", dtype, available=tuple(x for x in Kernels.registered("cpu") if x.name.startswith("cpu"))
    )


def widened_kernels(dtype):
    return Kernels("wide", "cpu", dtype, available=tuple(x for x in Kernels.registered("cpu") if "fp32" in x.name))


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def assert_every_row_close(got, want):
    """A wrong edge tile would drown in the norm of the whole."""
    assert got.shape == want.shape
    assert ((wide(got) - want).norm(dim=-1) / want.norm(dim=-1)).max() <= ROW_TOLERANCE[got.dtype]


@pytest.mark.parametrize(
    ("kernels", "dtype"),
    [
        *(pytest.param(native_kernels, dtype, marks=needs_x86) for dtype in native.DTYPES),
        (widened_kernels, torch.bfloat16),
        (widened_kernels, torch.float16),
    ],
)
def test_linear_on_shapes_around_every_tile_edge(kernels, dtype, threads, monkeypatch):
    monkeypatch.setattr(cpu, "multiplies_natively", lambda dtype: dtype == torch.float32)
    rng = random.Random(0)
    shapes = [(2311, [32], 32), (20, [1568, 32], 800), (17, [4128, 32], 96)]
    for _ in range(25):
        widths = [rng.choice([32, 96, 768, 800]) for _ in range(rng.randint(1, 2))]
        shapes.append((rng.randint(16, 60), widths, rng.choice([32, 64, 96, 256, 288, 544])))
    for rows, widths, columns in shapes:
        inputs = [noise(2, rows + 1, width, dtype=dtype)[:, 1:] for width in widths]
        weight = noise(columns, sum(widths), dtype=dtype, scale=2 * sum(widths) ** -0.5)
        bias, form = rng.choice([None, noise(columns, dtype=dtype)]), rng.choice([None, "tanh", "fast", "none"])
        want = wide(torch.cat(inputs, -1)) @ wide(weight).T + (0 if bias is None else wide(bias))
        got = kernels(dtype).linear(inputs, weight, bias, form)
        assert got.dtype == dtype
        assert_every_row_close(got, want if form is None else operators.gelu(want, form))


@each_native_dtype
def test_attention_on_shapes_around_every_tile_edge(dtype, threads):
    rng = random.Random(0)
    for keys in (1, 15, 17, 32, 33, 64, 65, 97, 255, 256, 257, 511, 512, 513, 545, 1100):
        queries, head_size = rng.choice([1, 5, 48, 49, 103]), rng.choice([32, 64, 96, 128, 256])
        query = noise(2, queries, 2, head_size, dtype=dtype, scale=rng.choice([1, 10]))
        key, value = (noise(2, keys, 2, head_size, dtype=dtype) for _ in range(2))
        got = native_kernels(dtype).attention(query, key, value, None, head_size**-0.5)
        assert_every_row_close(got, operators.attention(query, key, value))
        same, lse = native_kernels(dtype).attention_with_lse(query, key, value, None, head_size**-0.5)
        scores = torch.einsum("bqhd,bkhd->bqhk", wide(query), wide(key)) * head_size**-0.5
        assert torch.equal(same, got)
        torch.testing.assert_close(wide(lse), scores.logsumexp(-1, keepdim=True), rtol=1e-5, atol=1e-4)


@each_native_dtype
def test_attention_when_all_scores_are_far_below_zero(dtype):
    """The padding of the last tile scores 0, and must not become the maximum."""
    query, key = torch.full((1, 3, 1, 32), 9, dtype=dtype), noise(1, 37, 1, 32, dtype=dtype, scale=0.1) - 9
    value = noise(1, 37, 1, 32, dtype=dtype)
    got = native_kernels(dtype).attention(query, key, value, None, 0.2)
    assert_every_row_close(got, operators.attention(query, key, value, scale=0.2))


@each_native_dtype
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_non_finite_input_stays_visible(dtype, poison):
    x = noise(1, 20, 1, 32, dtype=dtype)
    bad = x.clone()
    bad[0, 7, 0, 3] = poison
    kernels = native_kernels(dtype)
    for qkv in ((bad, x, x), (x, bad, x), (x, x, bad)):
        assert not kernels.attention(*qkv, None, 1.0).isfinite().all()
    assert not kernels.linear([bad], noise(32, 32, dtype=dtype), None, "tanh").isfinite().all()
    assert not kernels.norm_rope([bad], [noise(32, dtype=dtype)], 1e-6, None, "interleaved").isfinite().all()


@each_native_dtype
def test_operands_that_do_not_fit_never_reach_the_c_code(dtype):
    x, kernels = noise(1, 20, 1, 32, dtype=dtype), native_kernels(dtype)
    with pytest.raises(RuntimeError, match="shapes"):
        kernels.linear([x], noise(32, 64, dtype=dtype), None, None)
    short = kernels.rope_tables(torch.ones(5, 32), torch.ones(5, 32), x, "interleaved")
    with pytest.raises(RuntimeError, match="size"):
        kernels.norm_rope([x], [noise(32, dtype=dtype)], 1e-6, short, "interleaved")


@each_native_dtype
def test_results_are_rounded_to_nearest_even_as_torch_rounds(dtype):
    x, bias = noise(64, 32, dtype=dtype), noise(32, dtype=dtype)
    assert torch.equal(native_kernels(dtype).linear([x], torch.eye(32, dtype=dtype), bias, None), x + bias)


@needs_x86
@pytest.mark.parametrize("form", ["tanh", "fast"])
def test_gelu_holds_from_tiny_to_huge_values(form):
    x = (torch.logspace(-8, 30, 1024) * torch.tensor([[1.0], [-1.0]])).view(64, 32)
    got = native_kernels(torch.float32).linear([x], torch.eye(32), None, form)
    torch.testing.assert_close(wide(got), operators.gelu(wide(x), form), rtol=1e-6, atol=1e-7)


@needs_x86
@pytest.mark.slow
def test_the_library_is_reused_and_a_damaged_one_is_rebuilt(tmp_path, monkeypatch):
    def load():
        return native.library.__wrapped__(torch.bfloat16)

    monkeypatch.setenv("SD_NPU_CACHE", str(tmp_path / "first"))
    load()
    (built,) = (tmp_path / "first").iterdir()
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        assert load()._name == str(built)

    damaged = tmp_path / "second" / built.name
    damaged.parent.mkdir()
    damaged.write_bytes(built.read_bytes()[:5000])
    monkeypatch.setenv("SD_NPU_CACHE", str(damaged.parent))
    assert load().linear_scratch(1) > 0
    assert damaged.read_bytes() == built.read_bytes()


@needs_x86
def test_the_avx512_kernels_build_even_where_they_cannot_run(tmp_path, monkeypatch):
    monkeypatch.setenv("SD_NPU_CACHE", str(tmp_path))
    monkeypatch.setattr(cpu, "has_avx512", lambda: True)
    in_fp32 = native.library.__wrapped__(torch.float32)
    monkeypatch.setattr(cpu, "has_avx512_bf16", lambda: True)
    assert native.library.__wrapped__(torch.bfloat16).attention_scratch(64, 32, 1) != in_fp32.attention_scratch(
        64, 32, 1
    )


@needs_x86
@pytest.mark.inductor
@pytest.mark.parametrize(
    ("family", "quantize"), [("flux", None), ("flux", "int8"), ("wan", "int8"), ("wan", "int4-weights")]
)
@pytest.mark.usefixtures("no_inductor")
def test_with_amx_the_products_are_torchs_and_the_passes_between_them_ours(family, quantize, monkeypatch):
    monkeypatch.setattr(cpu, "has_amx", lambda: True)
    monkeypatch.setattr(cpu, "multiplies_natively", lambda dtype: True)
    stock = models.make_model(family).bfloat16()
    model = models.accelerate(copy.deepcopy(stock), compile="blocks", quantize=quantize)
    assert models.error(models.run(model), models.run(stock)) < (0.25 if quantize == "int4-weights" else 0.05)
    assert {(x["kernels"].partition(" with ")[2], x["checked"]) for x in models.summary(model)["blocks"]} == {
        ("torch's products", True)
    }
    with torch.profiler.profile() as profile:
        models.run(model)
    called = {x.key.removeprefix("sd_npu::") for x in profile.key_averages() if x.key.startswith("sd_npu::")}
    wanted = {
        None: set(),
        "int8": {"norm_quantize", "quantize", "int8_linear"},
        "int4-weights": {"int4_weight_linear", "int8_weight_linear"},
    }
    assert called - {"norm_rope"} == wanted[quantize]
