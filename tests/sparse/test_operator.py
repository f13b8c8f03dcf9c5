from functools import cache, partial

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sd_npu
from sd_npu import ops
from sd_npu.ops.reference import TORCH
from sd_npu.ops.sparse import devices
from sd_npu.ops.sparse.attention import Tokens, sparse_attention
from sd_npu.ops.sparse.kernels import BLOCK, GROUP, Blocks, SparseKernels
from tests.models import error
from tests.operators import noise
from tests.sparse.inputs import clustered, dense


def attend(qkv, density, tolerance=None, mask=None, image=None, **more):
    query = qkv[0]
    kernels = devices.select_sparse_kernels("auto", query.device, query.dtype)
    tokens = Tokens.of(image or range(query.shape[1]), query.shape[1], query.device)
    return sparse_attention(kernels, TORCH, qkv, mask, query.shape[-1] ** -0.5, tokens, density, tolerance, **more)


def random_blocks(dtype, head_size=32, others=5):
    kept = noise(2, 3, 5) > 0
    kept[0, 1], kept[1, 2] = False, True
    shapes = [(2, count, head_size) for count in (3 * BLOCK, 5 * BLOCK, 5 * BLOCK, 20 + others, 20 + others)]
    query, key, value, *summaries = (noise(*shape).to(dtype) for shape in shapes)
    bias = 8 * noise(2, 3, 20 + others)
    bias[..., :20].masked_fill_(kept.repeat_interleave(4, 2), -3e4)
    return Blocks(query, key, value, kept, *summaries, bias.to(dtype))


def by_definition(blocks, scale):
    query, key, value, kept, summary_keys, summary_values, bias = (x.cpu().double() for x in blocks)
    exact = query @ key.mT + kept.repeat_interleave(BLOCK, 1).repeat_interleave(BLOCK, 2).log()
    scores = torch.cat([exact, query @ summary_keys.mT + bias.repeat_interleave(BLOCK, 1)], 2)
    return (scale * scores).softmax(-1) @ torch.cat([value, summary_values], 1)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize(
    ("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2), (torch.half, 2e-3)], ids=str
)
@pytest.mark.parametrize(("head_size", "others"), [(32, 0), (40, 5), (128, 600)])
def test_a_kernel_attends_to_the_kept_blocks_and_the_summaries(device, kernels, dtype, limit, head_size, others):
    blocks = random_blocks(dtype, head_size, others)
    got = devices.select_sparse_kernels(kernels, device, dtype).block_attention(blocks, 0.2)
    assert error(got, by_definition(blocks, 0.2)) < limit


@pytest.mark.graphs
@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse")
def test_the_path_of_cuda_on_any_device(monkeypatch):
    def uncompiled(*qkv, block_mask, **rest):  # which ignores the lists of blocks
        kept = block_mask.to_dense().bool()
        block_mask.mask_mod = lambda sample, head, row, column: kept[sample, head, row // BLOCK, column // BLOCK]
        return flex_attention(*qkv, block_mask=block_mask, **rest)

    monkeypatch.setattr(devices, "flex_attention", uncompiled)
    monkeypatch.setattr(devices, "_compiled_flex", lambda: devices._flex)
    blocks = random_blocks(torch.float32, 40)
    for some in (blocks, Blocks._make(x[:1] for x in blocks)):
        assert error(devices._on_cuda(None, some, 0.2), by_definition(some, 0.2)) < 1e-5


@pytest.mark.graphs
@pytest.mark.filterwarnings("ignore:return_lse")
def test_flex_attention_is_compiled_once_for_all_sizes(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    monkeypatch.setattr(devices, "_compiled_flex", cache(devices._compiled_flex.__wrapped__))
    for heads, count in ((3, 5), (2, 7), (1, 4), (6, 6)):
        query, key, value = (noise(heads, count * BLOCK, 32) for _ in range(3))
        summaries = noise(heads, 9, 32), noise(heads, 9, 32), noise(heads, count, 9)
        assert (
            devices._on_cuda(None, Blocks(query, key, value, noise(heads, count, count) > 0, *summaries), 0.2).shape
            == query.shape
        )
    assert len(graphs) == 1


def test_for_a_matrix_unit_neighbouring_queries_share_their_gathered_blocks(monkeypatch):
    monkeypatch.setattr("sd_npu.ops.sparse.kernels._FEWEST_RUNS", 4)
    qkv, kernels = (
        [x.cpu() for x in clustered(9 * BLOCK, clusters=4)],
        devices.select_sparse_kernels("torch", torch.device("cpu"), torch.float32),
    )
    got = sparse_attention(kernels, TORCH, qkv, None, 32**-0.5, Tokens.of(range(9 * BLOCK), 9 * BLOCK, "cpu"), 0.4)
    kept = got.selections[0].kept
    assert torch.equal(kept[:, 0:8:2], kept[:, 1:8:2])
    assert 0.3 < got.density.min() <= got.density.max() <= 0.4
    assert error(got.output, dense(*qkv)) < 0.1


@pytest.mark.cpu_only
@pytest.mark.parametrize("choice", ["auto", "torch"])
def test_the_cpu_never_reads_a_dropped_block(device, choice):
    blocks, kernels = random_blocks(torch.float32), devices.select_sparse_kernels(choice, device, torch.float32)
    blocks.kept[:, :, 2] = False
    want = kernels.block_attention(blocks, 0.2)
    blocks.value[:, 2 * BLOCK : 3 * BLOCK] = torch.nan
    assert torch.equal(kernels.block_attention(blocks, 0.2), want)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("blocks", [2, 5, 8])
def test_clusters_are_a_permutation_with_like_tokens_together(device, kernels, blocks):
    along = noise(2, blocks * BLOCK, 1)
    features = along * noise(2, 1, 32) + 3
    order = devices.select_sparse_kernels(kernels, device, torch.float32).cluster(features)
    assert torch.equal(order.sort().values, torch.arange(blocks * BLOCK, device=device).expand(2, -1))
    groups = along[..., 0].gather(1, order).unflatten(1, (-1, GROUP))
    assert (groups.amax(2) - groups.amin(2)).sum(1).le(along.amax((1, 2)) - along.amin((1, 2))).all()


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_the_error_falls_as_the_density_rises(kernels):
    qkv = clustered(batch=2, clusters=8, spread=0.3)
    errors = [error(ops.sparse_attention(*qkv, density=x, kernels=kernels), dense(*qkv)) for x in (0.1, 0.25, 0.6, 1)]
    assert errors == sorted(errors, reverse=True)
    assert 1e-4 < errors[1] < 0.1
    assert errors[3] < 1e-5


def test_the_means_make_up_for_what_is_dropped():
    def without_means(blocks, scale):
        return SparseKernels().block_attention(blocks._replace(bias=torch.full_like(blocks.bias, -1e4)), scale)

    query, key, value = clustered()
    qkv = query / 3, key, value  # so that attention is spread over many clusters
    assert error(attend(qkv, 0.25).output, dense(*qkv)) < 0.3 * error(
        attend(qkv, 0.25, attend=without_means).output, dense(*qkv)
    )


@pytest.mark.parametrize("tokens", [1024, 1000])
def test_the_density_counts_every_pair_that_is_exact(tokens):
    image = tokens // BLOCK
    dropped = (image**2 - image**2 // 4) * BLOCK**2
    assert attend(clustered(tokens), 0.25).density.tolist() == pytest.approx([1 - dropped / tokens**2] * 2)


def test_text_is_exact_as_a_query_and_as_a_key():
    query, key, value = (noise(1, 530, 2, 32) for _ in range(3))
    query[..., 0], key[:, 520, :, 0] = 3, 20  # every query looks at one word
    got, want = ops.sparse_attention(query, key, value, 0.01, grid=(2, 16, 16)), dense(query, key, value)
    assert error(got[:, 512:], want[:, 512:]) < 1e-5
    assert (
        1e-4
        < error(got, want)
        < 0.1 * error(ops.sparse_attention(query[:, 18:], key[:, 18:], value[:, 18:], 0.01), want[:, 18:])
    )


@pytest.mark.parametrize("is_additive", [False, True])
@pytest.mark.parametrize("tolerance", [None, 0.1])
def test_a_masked_key_never_counts(device, is_additive, tolerance):
    query, key, value = clustered(1040, batch=2)
    keeps = torch.ones(2, 1, 1, 1040, dtype=torch.bool, device=device)
    keeps[0, ..., 3:9] = keeps[1, ..., 500:503] = False  # in the text, and in the image
    value[~keeps[:, 0, 0]] = 1e4
    mask = keeps.float().log() if is_additive else keeps
    got = attend((query, key, value), 0.5, tolerance, mask, range(16, 1040)).output
    assert error(got, dense(query, key, value, keeps)) < 0.1


def test_the_guard_raises_only_the_heads_that_need_it_and_knows_their_error():
    qkv = clustered(2048, clusters=8)
    for x in qkv:
        x[:, :, 1] = 2 * noise(1, 2048, 32)
    want, unguarded, guarded = dense(*qkv), attend(qkv, 0.25), attend(qkv, 0.25, tolerance=0.1)
    assert error(unguarded.output[:, :, 1], want[:, :, 1]) > 0.4
    assert guarded.density.tolist() == [0.25, 1]
    assert error(guarded.output, want) < 0.1
    measured = attend(qkv, 0.25, tolerance=9).error.tolist()
    assert measured == pytest.approx([error(unguarded.output[:, :, x], want[:, :, x]) for x in (0, 1)], rel=0.4)


def test_a_sample_is_the_same_alone_and_each_time():
    qkv = clustered(batch=2)
    assert torch.equal(ops.sparse_attention(*qkv)[1:], ops.sparse_attention(*(x[1:] for x in qkv)))


def test_nothing_syncs_or_holds_a_value_for_each_query_and_key():
    class Largest(TorchDispatchMode):
        values = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            self.values = max([self.values, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
            return result

    qkv = [torch.empty(1, 32760, 2, 128, device="meta")] * 3  # which raise if they are read
    with Largest() as largest:
        attend(qkv, 0.25, 0.1, attend=lambda blocks, _: blocks.query)
    assert largest.values <= qkv[0].numel()


def test_non_finite_input_gives_non_finite_output():
    query, key, value = clustered()
    key[0, 5, 0] = torch.nan
    assert ops.sparse_attention(query, key, value)[0].isnan().all(0).all(-1).tolist() == [True, False]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        *(({"density": x}, "density") for x in (0, 1.5, float("nan"), "0.5", True)),
        *(({"grid": x}, "grid") for x in ((2, 32, 32), (32, 32), (1, 0, 4), 5)),
        ({"key": noise(1, 512, 2, 32), "value": noise(1, 512, 2, 32)}, "self-attention"),
    ],
    ids=range(10),
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(sd_npu.OptionError, match=cause):
        ops.sparse_attention(**dict(zip(("query", "key", "value"), clustered(), strict=True)) | arguments)
