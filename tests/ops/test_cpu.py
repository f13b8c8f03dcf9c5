import random

import pytest
import torch

from sd_npu.devices import cpu
from sd_npu.ops.cpu import NativeBf16Kernels, OneDnnKernels, WidenedKernels
from sd_npu.ops.native import build
from tests import operators
from tests.operators import assert_close, noise, wide

pytestmark = pytest.mark.cpu_only
needs_bf16 = pytest.mark.skipif(not cpu.has_avx512_bf16(), reason="this CPU has no AVX-512 BF16")
BF16 = torch.bfloat16


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def assert_every_row_close(got, want):
    """A wrong edge tile would drown in the norm of the whole."""
    assert got.shape == want.shape
    assert ((wide(got) - want).norm(dim=-1) / want.norm(dim=-1)).max() <= 1e-2


@pytest.mark.parametrize(
    ("kernels", "dtype"),
    [
        pytest.param(NativeBf16Kernels, BF16, marks=needs_bf16),
        (WidenedKernels, BF16),
        (WidenedKernels, torch.float16),
        (OneDnnKernels, torch.float32),
    ],
)
def test_linear_on_shapes_around_every_tile_edge(kernels, dtype, threads):
    rng = random.Random(0)
    shapes = [(2311, [32], 32), (20, [1568, 32], 800)]
    for _ in range(25):
        widths = [rng.choice([32, 96, 768, 800]) for _ in range(rng.randint(1, 2))]
        shapes.append((rng.randint(16, 60), widths, rng.choice([32, 64, 96, 256, 288, 544])))
    for rows, widths, columns in shapes:
        inputs = [noise(2, rows + 1, width, dtype=dtype)[:, 1:] for width in widths]
        weight = noise(columns, sum(widths), dtype=dtype, scale=2 * sum(widths) ** -0.5)
        bias, form = rng.choice([None, noise(columns, dtype=dtype)]), rng.choice([None, "tanh", "fast", "none"])
        want = wide(torch.cat(inputs, -1)) @ wide(weight).T + (0 if bias is None else wide(bias))
        got = kernels().linear(inputs, weight, bias, form)
        assert got.dtype == dtype
        assert_every_row_close(got, want if form is None else operators.gelu(want, form))


@needs_bf16
def test_attention_on_shapes_around_every_tile_edge(threads):
    rng = random.Random(0)
    for keys in (1, 15, 17, 32, 33, 64, 65, 97, 511, 512, 513, 545, 1100):
        queries, head_size = rng.choice([1, 5, 48, 49, 103]), rng.choice([32, 64, 96, 128, 256])
        query = noise(2, queries, 2, head_size, dtype=BF16, scale=rng.choice([1, 10]))
        key, value = (noise(2, keys, 2, head_size, dtype=BF16) for _ in range(2))
        got = NativeBf16Kernels().attention(query, key, value, None, head_size**-0.5)
        assert_every_row_close(got, operators.attention(query, key, value))


@needs_bf16
def test_attention_when_all_scores_are_far_below_zero():
    """The padding of the last tile scores 0, and must not become the maximum."""
    query, key = torch.full((1, 3, 1, 32), 9, dtype=BF16), noise(1, 37, 1, 32, dtype=BF16, scale=0.1) - 9
    value = noise(1, 37, 1, 32, dtype=BF16)
    assert_close(
        NativeBf16Kernels().attention(query, key, value, None, 0.2),
        operators.attention(query, key, value, scale=0.2),
        BF16,
    )


@needs_bf16
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_non_finite_input_stays_visible(poison):
    x = noise(1, 20, 1, 32, dtype=BF16)
    bad = x.clone()
    bad[0, 7, 0, 3] = poison
    kernels = NativeBf16Kernels()
    for qkv in ((bad, x, x), (x, bad, x), (x, x, bad)):
        assert not kernels.attention(*qkv, None, 1.0).isfinite().all()
    assert not kernels.linear([bad], noise(32, 32, dtype=BF16), None, "tanh").isfinite().all()
    assert not kernels.norm_rope([bad], [noise(32, dtype=BF16)], 1e-6, None, "interleaved").isfinite().all()


@needs_bf16
def test_operands_that_do_not_fit_never_reach_the_c_code():
    x, kernels = noise(1, 20, 1, 32, dtype=BF16), NativeBf16Kernels()
    with pytest.raises(RuntimeError, match="shapes"):
        kernels.linear([x], noise(32, 64, dtype=BF16), None, None)
    short = kernels.rope_tables(torch.ones(5, 32), torch.ones(5, 32), x, "interleaved")
    with pytest.raises(RuntimeError, match="size"):
        kernels.norm_rope([x], [noise(32, dtype=BF16)], 1e-6, short, "interleaved")


@needs_bf16
def test_the_library_is_reused_and_a_damaged_one_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("SD_NPU_CACHE", str(tmp_path / "first"))
    build.load_library()
    (built,) = (tmp_path / "first").iterdir()
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        assert build.load_library()._name == str(built)

    damaged = tmp_path / "second" / built.name
    damaged.parent.mkdir()
    damaged.write_bytes(built.read_bytes()[:5000])
    monkeypatch.setenv("SD_NPU_CACHE", str(damaged.parent))
    assert build.load_library().linear_scratch(1) > 0
    assert damaged.read_bytes() == built.read_bytes()
