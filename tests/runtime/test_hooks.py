"""Whatever else is attached to a model keeps working, whichever came first."""

import copy
import functools
import re

import accelerate as hf_accelerate
import pytest
import torch
from diffusers import FirstBlockCacheConfig
from diffusers.hooks import HookRegistry, ModelHook
from diffusers.models.attention_processor import SD3IPAdapterJointAttnProcessor2_0
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor, FluxIPAdapterAttnProcessor

import sd_npu
from tests import models, pipelines
from tests.marks import slow
from tests.models import accelerate, assert_differs, assert_same, denoise, make_model, make_pair, run, summary
from tests.operators import noise


def halve(output):
    return output / 2 if isinstance(output, torch.Tensor) else tuple(x if x is None else x / 2 for x in output)


@pytest.mark.parametrize("family", ["flux", "wan", *slow("sd3.5", "qwen-image")])
def test_a_hook_on_any_module_takes_effect_and_fires_once_even_during_the_check(family):
    model, stock = make_model(family), make_model(family)
    for name, _ in stock.named_modules():
        if not re.match(r"\w*blocks\.[02]|pos_embed$|condition_embedder", name):
            continue
        accelerate(model)
        seen, outputs = ([], []), []
        for target, shapes in zip((model, stock), seen, strict=True):

            def hook(module, args, output, shapes=shapes):
                shapes.append([getattr(x, "shape", type(x)) for x in args])
                return halve(output)

            with target.get_submodule(name).register_forward_hook(hook):
                outputs.append(run(target, models.make_inputs(target, per_token=True)))
        assert seen[0] == seen[1], name
        assert models.error(*outputs) <= 1e-5, name
        assert summary(model)["fusions"]["gated_residual"] >= {"qwen-image": 8, "wan": 4}.get(family, 10)


class Halve(ModelHook):
    calls = 0

    def post_forward(self, module, output):
        self.calls += 1
        return halve(output)


class Passing(ModelHook):
    def new_forward(self, module, *args, **kwargs):
        return self.fn_ref.original_forward(*args, **kwargs)


def add_diffusers_hooks(model):
    for name in ("transformer_blocks.0", "transformer_blocks.1.attn.to_v"):
        registry = HookRegistry.check_if_exists_or_initialize(model.get_submodule(name))
        registry.register_hook(Passing(), "passing")
        registry.register_hook(Halve(), "halve")


def group_offload(level):
    options = {"num_blocks_per_group": 1} if level == "block_level" else {}
    return lambda pipe: pipe.transformer.enable_group_offload(models.DEVICE, offload_type=level, **options)


ATTACHMENTS = {
    "diffusers hooks": lambda pipe: add_diffusers_hooks(pipe.transformer),
    "first-block cache": lambda pipe: pipe.transformer.enable_cache(FirstBlockCacheConfig(threshold=100)),
    "model offload": lambda pipe: pipe.enable_model_cpu_offload(device=models.DEVICE),
    "sequential offload": models.sequential_offload,
    "offload by block": lambda pipe: hf_accelerate.cpu_offload(
        pipe.transformer.transformer_blocks[0], models.DEVICE, preload_module_classes=["FluxTransformerBlock"]
    ),
    "group offload": group_offload("block_level"),
    "leaf offload": group_offload("leaf_level"),
    "layerwise casting": lambda pipe: pipe.transformer.enable_layerwise_casting(torch.float16, torch.float32),
    "merged projections": lambda pipe: pipe.transformer.fuse_qkv_projections(),
}


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("attachment", ATTACHMENTS)
def test_it_works_in_either_order_and_survives_restore(attachment, order):
    pipe, stock = models.make_pipeline("flux"), models.make_pipeline("flux")
    ATTACHMENTS[attachment](stock)
    if order == "after":
        run(accelerate(pipe).transformer)
    ATTACHMENTS[attachment](pipe)
    if order == "before":
        accelerate(pipe)
    want = denoise(stock)
    for _ in range(2):  # model offload takes its hooks off and puts them on again after each call
        models.assert_same_at_every_step(denoise(pipe), want)
    assert summary(pipe)["fusions"]["attention"] == 4
    assert all(group["checked"] for group in summary(pipe)["blocks"])
    assert torch.equal(denoise(sd_npu.restore(pipe)), want)


@pytest.mark.parametrize("attachment", ["sequential offload", "group offload", "leaf offload", "layerwise casting"])
@pytest.mark.parametrize("case", ["Qwen-Image, padded and guided", "Wan TI2V from an image"])
def test_qwen_image_and_wan_under_offload(case, attachment):
    pipe, request = pipelines.make_case(case)
    ATTACHMENTS[attachment](pipe)
    want = denoise(pipe, **request)
    models.assert_same_at_every_step(denoise(accelerate(pipe), **request), want)
    assert [group["checked"] for group in summary(pipe)["blocks"]] == [True]


def test_removing_hooks_that_came_first_leaves_ours_in_place():
    model = make_model("flux")
    add_diffusers_hooks(model)
    run(accelerate(model, gelu="fast"))
    assert model.transformer_blocks[1].attn.to_v._diffusers_hook.hooks["halve"].calls == 1
    for name in ("halve", "passing"):
        HookRegistry.check_if_exists_or_initialize(model).remove_hook(name)
    assert_same(run(model), run(models.with_fast_gelu(make_model("flux"))))


@pytest.mark.parametrize("order", ["before", "after"])
def test_a_forward_that_the_user_wrapped_keeps_running(order):
    def wrap(model):
        block = model.transformer_blocks[0]
        inner = block.forward
        block.forward = lambda **inputs: halve(inner(**inputs))
        return model

    model = accelerate(wrap(make_model("flux"))) if order == "before" else wrap(accelerate(make_model("flux")))
    want = run(wrap(make_model("flux")))
    assert_same(run(accelerate(model)), want)
    assert [entry["module"] for entry in summary(model)["left_stock"]] == ["transformer_blocks.0"] * (order == "before")
    assert torch.equal(run(sd_npu.restore(model)), want)


def test_sd3s_merged_processor_keeps_its_own_behaviour():
    """It leaves out the q/k norm."""
    stock = make_model("sd3.5", dual_attention_layers=())
    unmerged = run(stock)
    stock.fuse_qkv_projections()
    assert_differs(run(stock), unmerged)
    assert_same(run(accelerate(copy.deepcopy(stock))), run(stock))


class Counting(FluxAttnProcessor):
    calls = 0

    def __call__(
        self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None, image_rotary_emb=None, gain=1
    ):
        self.calls += 1
        return super().__call__(attn, gain * hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)


def test_a_users_processor_keeps_running_and_is_reported():
    model, stock = make_pair("flux", compile=True)
    processor = Counting()
    model.set_attn_processor(processor)
    stock.set_attn_processor(Counting())
    want = run(stock, joint_attention_kwargs={"gain": 2})
    assert_differs(want, run(stock))
    assert_same(run(model, joint_attention_kwargs={"gain": 2}), want)
    assert processor.calls == 4
    assert summary(model)["left_stock"][0] == {
        "module": "transformer_blocks.0.attn",
        "reason": "uses the processor Counting",
    }
    assert (summary(model)["fusions"]["attention"], summary(model)["fusions"]["adaln"]) == (0, 10)


@pytest.mark.parametrize("family", ["flux", "sd3.5"])
def test_ip_adapter(family):
    model, stock = make_pair(family)
    image = noise(1, 4, 16)
    for target in (model, stock):
        for block in target.transformer_blocks:
            if family == "flux":
                processor = FluxIPAdapterAttnProcessor(models.WIDTH, 16)
            else:
                processor = SD3IPAdapterJointAttnProcessor2_0(models.WIDTH, 16, models.HEAD_SIZE, timesteps_emb_dim=16)
            block.attn.set_processor(models.randomise(processor))

    def prompted(target, image):
        extras = {"ip_hidden_states": [image]} if family == "flux" else {"ip_hidden_states": image, "temb": image[:, 0]}
        return run(target, joint_attention_kwargs=extras)

    assert_differs(prompted(stock, image), prompted(stock, -image))
    assert_same(prompted(model, image), prompted(stock, image))


def test_an_attention_backend_that_the_user_chose_is_kept():
    model, stock = make_pair("flux")
    for block in model.transformer_blocks:
        block.attn.set_attention_backend("_native_math")
    assert_same(run(model), run(stock))
    assert [entry["reason"] for entry in summary(model)["left_stock"]] == [
        "uses the attention backend _native_math"
    ] * 2


def test_global_module_hooks_see_what_they_see_in_stock():
    seen = [], []
    for model, names in zip(make_pair("flux"), seen, strict=True):
        with torch.nn.modules.module.register_module_forward_hook(lambda m, *_, to=names: to.append(type(m))):
            run(model)
    assert seen[0] == seen[1]


def test_subclassed_and_chunked_blocks_are_left_stock():
    model, stock = make_model("sd3"), make_model("sd3")
    first, second, _ = model.transformer_blocks
    first.__class__ = type("Mine", (type(first),), {})
    second.set_chunk_feed_forward(1, dim=1)
    assert_same(run(accelerate(model)), run(stock))
    assert [entry["reason"] for entry in summary(model)["left_stock"]] == [
        "is a subclass, Mine",
        "has feed-forward chunking on",
    ]


@pytest.mark.parametrize("where", ["before a block", "after a block", "inside a block", "a wrapper", "a partial"])
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_hook_edits_the_embedding_and_the_rope_tables_where_nothing_counts_it(where, mode):
    def edit(module, args, kwargs, *output):
        kwargs.get("temb", kwargs.get("emb")).data.mul_(2)
        if "image_rotary_emb" in kwargs:
            kwargs["image_rotary_emb"][1].data.neg_()

    def wrapper(forward, *args, **kwargs):
        edit(None, args, kwargs)
        return forward(*args, **kwargs)

    model, stock = models.make_pair("flux")
    before = models.run(model)
    for block in (x.transformer_blocks[0 if where == "after a block" else 1] for x in (model, stock)):
        if where in ("a wrapper", "a partial"):
            wrapped = functools.partial(wrapper, block.forward)
            block.forward = wrapped if where == "a partial" else lambda *x, call=wrapped, **named: call(*x, **named)
            continue
        register = {
            "after a block": block.register_forward_hook,
            "inside a block": block.norm1.register_forward_pre_hook,
        }
        register.get(where, block.register_forward_pre_hook)(edit, with_kwargs=True)
    with mode():
        models.assert_differs(want := models.run(stock), before)
        models.assert_same(models.run(model), want)
