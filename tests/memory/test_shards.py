"""`Parallel(shard_weights=True)`, in real processes."""

import copy

import pytest
import torch

import sd_npu
from sd_npu import Parallel
from sd_npu.compiler.backends.base import why_torch_cannot_compile
from sd_npu.features.memory.offload_group import offload_group_of
from tests import saved_pipelines
from tests.budgets import least_for, weight_bytes
from tests.loras import make_lora
from tests.marks import slow
from tests.models import (
    accelerate,
    assert_differs,
    assert_same,
    denoise,
    error,
    make_inputs,
    make_model,
    make_pipeline,
    run,
    summary,
)
from tests.other_models import output, today, todays_inputs
from tests.ranks import on_ranks

pytestmark = pytest.mark.cpu_only
ULYSSES = Parallel(ulysses=2, shard_weights=True)


def held_by_blocks(model):
    """The memory behind their tensors and shares."""
    groups = [group for group in map(offload_group_of, model.modules()) if group]
    tensors = [x for group in groups for x in (*group.module.parameters(), *group.module.buffers(), group.shard.values)]
    return sum(x.untyped_storage().nbytes() for x in tensors)


@pytest.mark.parametrize("layout", [ULYSSES, *slow(Parallel(ring=3, shard_weights=True))], ids=repr)
def test_each_rank_holds_its_share_and_restore_brings_all_back(layout):
    model = make_model("flux", num_layers=3, num_single_layers=4)
    want, state = run(model), copy.deepcopy(model.state_dict())
    whole = weight_bytes(model.transformer_blocks) + weight_bytes(model.single_transformer_blocks)

    def work(rank):
        accelerate(model, parallel=layout)
        for _ in range(2):
            assert_same(run(model), want)
        assert held_by_blocks(model) <= (1 / layout.ranks + 0.02) * whole
        result = summary(model)
        assert (result["left_stock"], result["fallbacks"], result["memory"]["streamed_bytes"]) == ([], [], 0)
        assert result["memory"]["resident_bytes"] + result["memory"]["gathered_bytes"] >= whole
        sd_npu.restore(model)
        assert all(torch.equal(x, state[name]) for name, x in model.state_dict().items())

    on_ranks(layout.ranks, work)


def test_with_a_budget_and_int8(tmp_path, monkeypatch):
    monkeypatch.setattr("sd_npu.features.memory.packing.cache_folder", lambda: tmp_path)
    model = make_model("flux", num_layers=3, num_single_layers=4)

    def work(rank):
        want = run(accelerate(model, parallel=Parallel(ulysses=2), quantize="int8"))
        least_for(model, lambda: run(model), parallel=ULYSSES, quantize="int8")
        assert torch.equal(run(model), want)
        assert summary(model)["memory"]["streamed_blocks"] > 3

    on_ranks(2, work)


@pytest.mark.parametrize("name", ["chroma", *slow("wan-vace", "ltx-2")])
def test_a_model_with_no_family(name):
    model = today(name)
    want = output(model, inputs := todays_inputs(name, model))

    def work(rank):
        for _ in range(2):
            assert_same(output(model if _ else accelerate(model, parallel=ULYSSES), inputs), want)

    on_ranks(2, work)


@pytest.mark.parametrize(
    "layout", [Parallel(batch=2, shard_weights=True), *slow(Parallel(2, 1, 2, shard_weights=True))], ids=repr
)
def test_guidance_two_experts_and_a_text_encoder(layout):
    pipe = saved_pipelines.PIPELINES["wan"]()

    def video():
        request = {"height": 32, "width": 48, "num_frames": 5, "num_inference_steps": 4, "max_sequence_length": 8}
        return pipe("a red circle", **request, generator=torch.Generator().manual_seed(0), output_type="pt")[0]

    want = video()

    def work(rank):
        accelerate(pipe, parallel=layout)
        assert error(video(), want) < 1e-4
        assert offload_group_of(pipe.text_encoder.encoder.block[0]).shard is not None

    on_ranks(layout.ranks, work)


def test_a_lora_loads_and_what_needs_whole_weights_is_refused(tmp_path):
    pipe, stock = make_pipeline("flux"), make_pipeline("flux")
    lora, plain = make_lora(pipe.transformer, 1), denoise(stock)
    stock.load_lora_weights(dict(lora))
    assert_differs(want := denoise(stock), plain)

    def work(rank):
        denoise(accelerate(pipe, parallel=ULYSSES))
        model = pipe.transformer
        for refused in (
            lambda: pipe.save_pretrained(tmp_path),
            lambda: model.load_state_dict(make_model("flux").state_dict()),
            lambda: copy.deepcopy(model),
            model.transformer_blocks.half,
            pipe.fuse_lora,
        ):
            with pytest.raises(sd_npu.UnsupportedError, match="only a shard"):
                refused()
        if not why_torch_cannot_compile():
            with pytest.raises(sd_npu.ExportError, match="only a shard"):
                sd_npu.export(model, tmp_path / "export", kwargs=make_inputs(stock.transformer))
        assert model.state_dict()["transformer_blocks.0.attn.to_q.weight"].is_meta
        pipe.load_lora_weights(dict(lora))
        assert error(denoise(pipe), want) < 1e-4
        sd_npu.restore(pipe).fuse_lora()
        assert error(denoise(pipe), want) < 1e-4

    on_ranks(2, work)
    assert list(tmp_path.iterdir()) == []


def test_ranks_with_different_room_agree_on_one_budget(monkeypatch):
    def work(rank):
        monkeypatch.setattr("sd_npu.features.memory.pool._free_bytes", lambda _: (2 - rank) * 10**9)
        run(model := accelerate(make_model("flux"), memory="auto", parallel=Parallel(ulysses=2)))
        return summary(model)["memory"]["budget_bytes"]

    assert on_ranks(2, work) == [950_000_000] * 2
