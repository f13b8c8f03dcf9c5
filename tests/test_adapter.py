"""`sd_npu.adapter`, against the formulas; and against npu-adapter itself where that is installed."""

import inspect
import os
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import sd_npu
from sd_npu import adapter
from tests.models import assert_same, error
from tests.operators import noise
from tests.ranks import on_ranks

DTYPES = [(torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]
ROPE_SHAPES = [
    ((2, 3, 5, 8), (2, 5, 8), 1),
    ((2, 3, 5, 8), (1, 5, 8), 1),
    ((2, 5, 3, 8), (2, 5, 8), 2),
    ((2, 5, 3, 8), (5, 8), 1),
    ((2, 3, 5, 8), (5, 8), 0),
    ((2, 3, 1, 8), (2, 1, 8), 1),
    ((5, 3, 8), (5, 8), 1),
]


@pytest.fixture
def original():
    """`make test` installs it, without the old torch that it asks for."""
    return pytest.importorskip("npu_adapter")


def assert_alike(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert error(got, want) < 1e-2


def test_every_public_function_is_there_with_the_same_arguments(original):
    functions = {name: x for name, x in vars(original).items() if inspect.isfunction(x) and name[0] != "_"}
    assert set(adapter.__all__) == {*functions, "HAS_NPU", "adapter_rmsnorm"}
    for name, function in functions.items():
        ours, theirs = (inspect.signature(x).parameters.values() for x in (getattr(adapter, name), function))
        assert [(x.name, x.default) for x in ours] == [(x.name, x.default) for x in theirs]


@pytest.mark.cpu_only
@pytest.mark.parametrize(("x_dtype", "other_dtype"), DTYPES, ids=str)
def test_the_results_are_the_originals(original, x_dtype, other_dtype):
    compare = assert_same if x_dtype == other_dtype == torch.float32 else assert_alike
    x, weight = noise(2, 3, 4, 5, 32, dtype=x_dtype), noise(32, dtype=other_dtype)
    compare(adapter.adapter_gelu(x), original.adapter_gelu(x))
    compare(adapter.adpater_rmsnorm(x, weight, 0.1), original.adpater_rmsnorm(x, weight, 0.1))
    ours, theirs = (module.contiguous_for_channels_last_3d_memory_format(x) for module in (adapter, original))
    assert ours.stride() == theirs.stride()
    for shape, table_shape, axis in ROPE_SHAPES:
        angles = noise(*table_shape, dtype=other_dtype)
        given = (noise(*shape, dtype=x_dtype), noise(*shape, dtype=x_dtype), angles.cos(), angles.sin(), None, axis)
        pairs = zip(
            adapter.apply_rotary_pos_emb_adapter(*given), original.apply_rotary_pos_emb_adapter(*given), strict=True
        )
        for got, want in pairs:
            compare(got, want)
    assert (adapter.has_npu(), adapter.HAS_NPU) == (original.has_npu(), original.HAS_NPU)
    assert adapter.get_compiler_backend() == original.get_compiler_backend()


def test_adapter_norm_works_off_an_npu_and_keeps_gradients():
    norm, x = torch.nn.RMSNorm(32, eps=0.1).to(noise(1).device), noise(3, 32)
    assert_same(out := adapter.adapter_norm(norm, x), norm(x))
    assert out.requires_grad


@pytest.mark.cpu_only
def test_what_is_process_wide_acts_only_when_called():
    def work(rank):
        assert not torch.are_deterministic_algorithms_enabled()
        adapter.deterministic_on()
        assert torch.are_deterministic_algorithms_enabled()
        adapter.adapt_to_accelerator_device()
        local_rank = os.environ.pop("LOCAL_RANK")
        adapter.init_distributed_adapter()
        assert not dist.is_initialized()
        os.environ["LOCAL_RANK"] = local_rank
        adapter.init_distributed_adapter()
        return dist.get_world_size(), torch.rand(1).item()

    assert on_ranks(2, work) == [(2, torch.rand(1, generator=torch.Generator().manual_seed(42)).item())] * 2


@pytest.mark.cpu_only
@pytest.mark.parametrize("with_ring", [False, True])
def test_long_context_attention(with_ring):
    query, key, value = noise(2, 20, 6, 32), noise(2, 20, 3, 32), noise(2, 20, 3, 32)

    def work(rank):
        adapter.init_distributed_adapter()
        if with_ring:  # what yunchang's set_seq_parallel_pg leaves behind
            ulysses, ring = (dist.new_subgroups_by_enumeration(x)[0] for x in ([[0, 1], [2, 3]], [[0, 2], [1, 3]]))
            groups = SimpleNamespace(ULYSSES_PG=ulysses, RING_PG=ring)
            sys.modules["yunchang.globals"] = SimpleNamespace(PROCESS_GROUP=groups)
        attend, own = adapter.get_longcontext_attention(), [x.chunk(4, 1)[rank] for x in (query, key, value)]
        whole = [x.transpose(1, 2) for x in (query, key, value)]
        for causal, scale in ((False, None), (True, 0.5)):
            want = F.scaled_dot_product_attention(*whole, is_causal=causal, scale=scale, enable_gqa=True)
            assert_same(attend(*own, softmax_scale=scale, causal=causal), want.transpose(1, 2).chunk(4, 1)[rank])
        want = F.scaled_dot_product_attention(whole[0][:, :, ::5], *whole[1:], enable_gqa=True)
        assert_same(attend(own[0][:, :1], *own[1:]), want.transpose(1, 2).chunk(4, 1)[rank])
        with pytest.raises(sd_npu.UnsupportedError, match="dropout"):
            attend(*own, dropout_p=0.1)

    on_ranks(4, work)
