"""`parallel`, in real processes. Each compares its own result with stock's in one process."""

import copy
import os
import pickle
import signal
from functools import partial

import pytest
import torch
import torch.distributed as dist
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch.utils._python_dispatch import TorchDispatchMode

import sd_npu
from sd_npu import Parallel
from sd_npu.diagnostics.meters import ProductCounter
from sd_npu.features.cache.forecast import Forecaster
from sd_npu.features.parallel import cost
from sd_npu.features.parallel.shards import Split
from sd_npu.features.parallel.vae import set_tile_sharing, tile_sharing
from sd_npu.features.quantize.check import _Sample
from sd_npu.ops.reference import Kernels
from sd_npu.runtime.fused_block import FusedBlockPatch
from sd_npu.runtime.model_parts import named_modules
from sd_npu.runtime.patch import patch_of
from tests import models, pipelines
from tests.loras import make_lora
from tests.marks import slow
from tests.models import (
    STEADY,
    accelerate,
    assert_same,
    assert_same_at_every_step,
    denoise,
    make_inputs,
    make_model,
    make_pipeline,
    run,
    summary,
)
from tests.ranks import on_ranks

pytestmark = pytest.mark.cpu_only
FAMILIES = ["flux", "sd3.5", "qwen-image", "wan"]
GUIDED = {"negative": True, "true_cfg_scale": 3.0}


def assert_split(target):
    result = summary(target)
    assert all(group["checked"] for group in result["blocks"])
    assert not result["fallbacks"]
    patches = [patch for _, x in named_modules(target) if isinstance(patch := patch_of(x), FusedBlockPatch)]
    variants = [key[2] for key in patches[0].session.chains if key[0].endswith(" blocks")]
    is_split = any(part[:1] == ("split",) for variant in variants for part in variant if isinstance(part, tuple))
    assert is_split or patches[0].session.options.parallel.batch == dist.get_world_size()  # which may split the calls
    assert not result["left_stock"] or all("peft" in entry["reason"] for entry in result["left_stock"])


@pytest.mark.parametrize(
    "layout",
    [Parallel(3), Parallel(ring=3), Parallel(2, 2), *slow(Parallel(ring=2, batch=2)), Parallel(batch=3)],
    ids=str,
)
def test_any_tokens_text_length_heads_and_batch(layout):
    """Two heads; and sizes that divide, that do not, and that leave a rank nothing but padding."""
    sizes = [(2, 4, 6, 12), (3, 5, 5, 7), (1, 1, 2, 1)]

    def work(rank):
        for family in FAMILIES:
            stock = models.make_harsh(make_model(family))
            model = accelerate(copy.deepcopy(stock), parallel=layout)
            for size in sizes:
                inputs = make_inputs(stock, *size, per_token=size[0] == 3)
                assert type(got := run(model, inputs)) is torch.Tensor
                assert models.error(got, run(stock, inputs)) < 1e-4, (family, size)
                assert_split(model)
            assert torch.equal(run(sd_npu.restore(model)), run(stock))

    on_ranks(layout.ranks, work)


@pytest.mark.parametrize("layout", [Parallel(2), Parallel(ring=2, batch=2)], ids=str)
@pytest.mark.slow
def test_every_pipeline_and_controlnet(layout):
    cases = {case: pipelines.make_case(case) for case in pipelines.CASES}
    cases |= {x: (pipelines.with_controlnet(x), {"control_image": pipelines.IMAGE}) for x in pipelines.CONTROLNETS}
    if layout.batch > 1:
        cases = {name: x for name, x in cases.items() if name in ("Flux", "SD3") or "Edit" in name or "TI2V" in name}
    wanted = {name: denoise(pipe, **request) for name, (pipe, request) in cases.items()}

    def work(rank):
        for name, (pipe, request) in cases.items():
            assert_same_at_every_step(denoise(accelerate(pipe, parallel=layout), **request), wanted[name])
            assert_split(pipe)

    on_ranks(layout.ranks, work)


class LargestTensor(TorchDispatchMode):
    """The most tokens that anything as wide as the heads has had."""

    tokens = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        if isinstance(out, torch.Tensor) and out.ndim >= 3 and out.shape[-1] == models.HEAD_SIZE:
            self.tokens = max(self.tokens, *out.shape[:-1])
        return out


def test_under_ring_no_rank_holds_the_whole_sequence_and_only_the_result_is_gathered():
    def work(rank):
        model, widths, gather = (
            accelerate(make_model("flux"), parallel=Parallel(ring=2), kernels="torch"),
            [],
            Split._gather,
        )
        Split._gather = lambda self, shard, tokens: widths.append(shard.shape[-1]) or gather(self, shard, tokens)
        inputs, largest = make_inputs(model, rows=10, columns=10, text_tokens=20), LargestTensor()
        control = [torch.ones(1, 100, models.WIDTH)]
        with largest:
            run(model, inputs, controlnet_block_samples=control, controlnet_single_block_samples=control)
        return largest.tokens, widths

    assert on_ranks(2, work) == [(60, [16])] * 2


@pytest.mark.parametrize("layout", [Parallel(2), Parallel(ring=2)], ids=str)
def test_masks_hooks_and_bfloat16(layout):
    def work(rank):
        model, stock = models.make_pair("flux", parallel=layout)
        inputs, keep = make_inputs(stock, batch=2), torch.rand(2, 31, generator=torch.Generator().manual_seed(0)) > 0.4
        keep[0, :4] = keep[0, 7:19] = False  # all of the first rank's keys
        for mask in (keep[:, None, None], keep[:, None, None].float().log(), keep[:1, None, None] * 2.0):
            extra = {"joint_attention_kwargs": {"attention_mask": mask}}
            models.assert_differs(run(stock, inputs, **extra), run(stock, inputs))
            assert_same(run(model, inputs, **extra), run(stock, inputs, **extra))
        for x in (model, stock):  # a hook on a block sees, and mixes, all tokens
            x.transformer_blocks[0].register_forward_hook(lambda _, __, y: (y[0], y[1].flip(1)))
            x.transformer_blocks[1].register_forward_hook(lambda _, __, y: (y[0], y[1].cumsum_(1).div_(9)))
        assert_same(run(model), run(stock))
        assert_split(model)
        for x in (model, stock):
            x.single_transformer_blocks[0].proj_mlp.register_forward_hook(lambda _, __, y: y.flip(1))
        with pytest.warns(sd_npu.FallbackWarning, match="Every rank computes all of a FluxSingleTransformerBlock"):
            assert_same(run(model), run(stock))
        extra = {"joint_attention_kwargs": {"attention_mask": torch.ones(31, 31).tril().bool()}}
        assert_same(run(model, **extra), run(stock, **extra))
        assert any("for each query" in line for line in summary(model)["fallbacks"])
        stock = models.make_harsh(make_model("flux")).bfloat16()
        models.assert_as_accurate_as_stock(accelerate(copy.deepcopy(stock), parallel=layout), stock)

    on_ranks(2, work)


@pytest.mark.parametrize("cache", [None, STEADY], ids=["uncached", "cached"])
def test_the_two_calls_of_guidance_run_side_by_side(cache):
    cases = [("true CFG", {}), ("Wan", {"batch": 1}), ("Qwen-Image Edit", {}), ("Kontext", GUIDED)]

    def work(rank):
        for case, more in cases:
            (pipe, request), (alone, _), events = pipelines.make_case(case), pipelines.make_case(case), []
            request = request | more | {"num_inference_steps": 8}
            next(x for x in pipe.transformer.children() if "Linear" in str(type(x))).register_forward_hook(
                lambda *_, events=events: events.append("computed")
            )
            pipe.transformer.register_forward_hook(lambda *_, events=events: events.append("returned"))
            broadcast, dist.broadcast = (
                dist.broadcast,
                lambda *x, events=events: events.append("shared") or dist.distributed_c10d.broadcast(*x),
            )
            got = denoise(accelerate(pipe, parallel=Parallel(batch=2), cache=cache), **request)
            dist.broadcast = broadcast
            assert_same_at_every_step(got, denoise(accelerate(alone, cache=cache), **request))
            assert summary(pipe)["cache"] == summary(alone)["cache"]
            # In the last step each rank computes one call, and nothing is waited for until both have returned.
            own = [["computed", "returned", "returned"], ["returned", "computed", "returned"]][rank]
            assert events[-5:] == [*own, "shared", "shared"], case
            assert not any("nothing to split" in note for note in summary(pipe)["notes"])
        pipe = accelerate(make_pipeline("flux"), parallel=Parallel(batch=2))
        assert_same_at_every_step(denoise(pipe), denoise(make_pipeline("flux")))
        assert "nothing to split" in summary(pipe)["notes"][0]

    on_ranks(2, work)


def test_a_branch_that_fails_on_one_rank_ends_the_request_on_all():
    def work(rank):
        pipe = accelerate(make_pipeline("flux"), parallel=Parallel(batch=2, timeout=60))
        want = denoise(pipe, **GUIDED)
        hook = pipe.transformer.x_embedder.register_forward_pre_hook(lambda *_: None if rank else 1 / 0)
        with pytest.raises(sd_npu.Error if rank else ZeroDivisionError, match="another rank" if rank else "zero"):
            denoise(pipe, **GUIDED)
        hook.remove()
        assert_same_at_every_step(denoise(pipe, **GUIDED), want)

    on_ranks(2, work)


@pytest.mark.inductor
@pytest.mark.parametrize("layout", [Parallel(2), *slow(Parallel(2, 2))], ids=str)
def test_with_everything_else(layout):
    def generate(**options):
        pipe = make_pipeline("flux", transformer=make_model("flux", num_layers=0))
        pipe.load_lora_weights(make_lora(pipe.transformer, 1))
        accelerate(pipe, cache=STEADY, quantize="int8", offload_modulation=True, **options)
        return denoise(pipe, num_inference_steps=8), summary(pipe)

    want, alone = generate()

    def work(rank):
        got, result = generate(parallel=layout, compile="blocks")
        assert models.error(got, want) < 0.02
        assert [(x["graph"], x["checked"]) for x in result["blocks"]] == [("inductor", True)]
        assert (result["cache"], result["compiles"]) == (alone["cache"], 1)
        return got.tolist()

    first, *others = on_ranks(layout.ranks, work)
    assert all(x == first for x in others)


@pytest.mark.parametrize("compile", [False, pytest.param("blocks", marks=pytest.mark.inductor)])
def test_ulysses_sends_some_heads_while_others_attend(compile, monkeypatch):
    monkeypatch.setattr("sd_npu.features.parallel.cost.LEAST_SHARD", 1)
    stock = make_model("flux", num_layers=0, num_attention_heads=5)  # three on a rank, one of them padding

    def work(rank):
        model, events = accelerate(copy.deepcopy(stock), compile=compile, parallel=Parallel(2)), []
        assert_same(run(model), run(stock))
        assert [(x["graph"] != "none", x["checked"]) for x in summary(model)["blocks"]] == [(bool(compile), True)]
        send, attend = dist.all_to_all_single, Kernels.attention
        if not compile:
            dist.all_to_all_single = lambda *x, **y: events.append("s" if y["async_op"] else "!") or send(*x, **y)
            Kernels.attention = lambda *x: events.append("a") or attend(*x)
            run(model)
        return "".join(events)

    assert on_ranks(2, work) == ["" if compile else "sssasasas" * 2] * 2


def test_the_ranks_skip_the_same_steps_and_leave_the_same_layers():
    def work(rank):
        pipe = accelerate(make_pipeline("flux"), parallel=Parallel(2), cache=sd_npu.Cache(tolerance=5), quantize="int8")
        if rank:  # this rank alone finds every forecast wild, and one layer sensitive
            record, layer = Forecaster.record, pipe.transformer.transformer_blocks[1].ff.net[2]
            Forecaster.record = lambda *x: (record(*x)[0], torch.tensor([1e4, 0, 0, 0]))
            error, address = _Sample.error, layer.values.data_ptr()
            _Sample.error = lambda self, kernels: (
                error(self, kernels) + (self.weight.tensors["values"].data_ptr() == address)
            )
        denoise(pipe, num_inference_steps=10)
        return summary(pipe)["cache"], [entry["module"] for entry in summary(pipe)["left_stock"]]

    first, second = on_ranks(2, work)
    assert first == second == ({"computed": 10, "skipped": 0}, ["transformer.transformer_blocks.1.ff.net.2"])


@pytest.mark.parametrize("fault", ["gated_residual", "attention_with_lse"])
def test_a_fault_on_one_rank_steps_all_down(fault):
    def work(rank):
        right = getattr(Kernels, fault)
        if rank and fault == "gated_residual":
            Kernels.gated_residual = lambda self, x, gate, y: right(self, x, 2 * gate, y)
        elif rank:
            Kernels.attention_with_lse = lambda *x: (right(*x)[0], -3 * right(*x)[1])
        model, stock = models.make_pair("flux", parallel=Parallel(ring=2))
        with pytest.warns(sd_npu.FallbackWarning):
            assert torch.equal(run(model), run(stock))
        assert ("on another rank" in summary(model)["fallbacks"][0]) == (rank == 0)
        with pytest.raises(sd_npu.VerificationError):
            run(accelerate(model, parallel=Parallel(ring=2), kernels="torch"))

    on_ranks(2, work)


@pytest.mark.parametrize("kind", ["kl", "wan 2.2", "qwen-image"])
def test_the_ranks_share_a_vaes_tiles(kind):
    stock = models.make_vae(kind)
    if kind == "kl":
        stock.enable_tiling()
        stock.tile_latent_min_size, stock.tile_sample_min_size = 8, 32
    else:
        stock.enable_tiling(32, 32, 16, 16)
    latent = torch.randn(1, 4, *{"kl": (14, 18), "wan 2.2": (2, 3, 3), "qwen-image": (1, 6, 8)}[kind])

    def decode(vae):
        calls = []
        vae.decoder.register_forward_hook(lambda *_: calls.append(None))
        with torch.no_grad():
            return vae.decode(latent).sample, len(calls)

    want, calls = decode(copy.deepcopy(stock))

    def work(rank):
        got, own = decode(vae := accelerate(stock, parallel=Parallel(3)))
        assert_same(got, want)
        assert "tiled_decode" not in vars(sd_npu.restore(vae))
        return own

    shares = on_ranks(3, work)
    assert (sum(shares), min(shares) > 0) == (calls, True)


def test_what_does_not_fit_is_refused_on_every_rank():
    def work(rank):
        model = make_model("flux")
        with pytest.raises(sd_npu.OptionError, match="needs 4 ranks, and there are 2"):
            accelerate(model, parallel=Parallel(2, 2))
        assert not dist.is_initialized()
        with pytest.raises(sd_npu.OptionError, match="different layouts"):
            accelerate(model, parallel=Parallel(ring=2) if rank else Parallel(2))
        assert not sd_npu.report(model).accelerated
        accelerate(model, parallel=Parallel(2))
        with pytest.raises(sd_npu.Error, match="different starting noise"):
            run(model, make_inputs(model, seed=rank))
        with pytest.raises(sd_npu.Error, match="different prompts"):
            run(model, make_inputs(model) | {"encoder_hidden_states": torch.ones(1, 5 + rank, models.TEXT)})
        assert_same(run(model), run(make_model("flux")))

    on_ranks(2, work)


def test_without_a_launcher():
    with pytest.raises(sd_npu.OptionError, match="torchrun --nproc-per-node 2"):
        accelerate(make_model("flux"), parallel=Parallel(2))
    for bad in (partial(Parallel, 0), partial(Parallel, ring=2.0), partial(accelerate, make_model("wan"), parallel=2)):
        with pytest.raises(sd_npu.OptionError, match="Parallel"):
            bad()
    assert_same(*map(run, models.make_pair("flux", parallel=Parallel())))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "freezes"])
def test_when_a_rank_is_lost_the_others_end_with_an_error(how):
    if how == signal.SIGSTOP and torch.__version__ < "2.9":
        pytest.skip("this gloo keeps the timeout that its group began with")

    def work(rank):
        pipe, calls = accelerate(make_pipeline("flux"), parallel=Parallel(ring=3, timeout=60)), []
        denoise(pipe)
        accelerate(pipe, parallel=Parallel(ring=3, timeout=60 if how == signal.SIGKILL else 3))

        def end(*_):
            calls.append(None)
            if rank == 2 and len(calls) == 2:
                os.kill(os.getpid(), how)

        pipe.transformer.single_transformer_blocks[0].register_forward_hook(end)
        with pytest.raises(sd_npu.Error, match="another rank has ended"):
            denoise(pipe)

    on_ranks(3, work, may_die=[2])


def test_the_cost_model():
    config = {"num_attention_heads": 40, "attention_head_dim": 128, "num_layers": 40, "ffn_dim": 13824}
    wan = cost.Workload.of(config, 21 * 30 * 52, branches=2)
    with torch.device("meta"):  # its FLOPs against those that stock computes
        block = WanTransformerBlock(5120, 13824, 40)
        with ProductCounter() as counter:
            block(*(torch.empty(1, x, 5120) for x in (wan.tokens, 512, 6)), None)
    assert cost.step_seconds(wan, Parallel()) * cost.FLOPS == pytest.approx(2 * 40 * counter.flops, rel=0.05)
    assert cost.best_layout(wan, 2) == Parallel(batch=2)
    for cards in range(2, 17):
        layout = cost.best_layout(wan, cards)
        assert layout.ranks == cards
        assert 0.7 * cards < cost.step_seconds(wan, Parallel()) / cost.step_seconds(wan, layout) <= cards
    assert cost.best_layout(cost.Workload.of(config | {"num_attention_heads": 1}, 32760, 1), 4) == Parallel(ring=4)


def test_a_vae_that_shares_its_tiles_pickles_as_stock_and_copies_as_itself():
    set_tile_sharing(vae := models.make_vae("kl"), Parallel(2))
    copied = copy.deepcopy(vae)
    assert (tile_sharing(copied), copied.tiled_decode.vae) == (Parallel(2), copied)
    pickled = pickle.dumps(vae)
    assert b"sd_npu" not in pickled
    assert pickle.loads(pickled).tiled_decode.__func__ is type(vae).tiled_decode
