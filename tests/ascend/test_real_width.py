"""Real-width models with no values: what reaches the device, and what a block costs. Counted, not timed."""

import subprocess
import sys

import diffusers
import pytest
import torch
import torch.nn.functional as F
import torch_npu
from accelerate import init_empty_weights
from diffusers.models import normalization
from diffusers.models.attention import JointTransformerBlock
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock, FluxTransformerBlock
from torch._subclasses import FakeTensorMode

import sd_npu
from sd_npu.compiler import aten
from sd_npu.diagnostics import workloads
from sd_npu.diagnostics.step_inputs import step_inputs
from sd_npu.runtime.graph_lookup import sessions_of
from tests.ascend.rig import kernels as rig
from tests.ascend.rig.trace import Trace
from tests.models import run, summary

pytestmark = pytest.mark.cpu_only


def block_inputs(batch, text_tokens, width, rotates):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    inputs = [empty(batch, 4096, width), empty(batch, text_tokens, width), empty(batch, width)]
    if rotates:
        inputs.append((empty(4608, 128, dtype=torch.float32), empty(4608, 128, dtype=torch.float32)))
    return inputs


def cost(block, inputs):
    with torch.no_grad(), Trace() as trace:
        block(*inputs)
    return trace


@pytest.mark.parametrize(
    ("build", "shape", "kernels", "megabytes"),
    [
        (lambda: FluxSingleTransformerBlock(3072, 24, 128), (1, 512, 3072, True), 20, 950),
        (lambda: FluxTransformerBlock(3072, 24, 128), (1, 512, 3072, True), 42, 1000),
        (lambda: JointTransformerBlock(2432, 38, 64, qk_norm="rms_norm"), (2, 333, 2432, False), 46, 1500),
    ],
    ids=["Flux single", "Flux double", "SD3.5-large"],
)
def test_cost_of_a_block_at_1024_px(build, shape, kernels, megabytes):
    with torch.device("meta"):
        block = build().bfloat16()
    trace = cost(sd_npu.accelerate(block, kernels="ascend", compile=False, verify=False), block_inputs(*shape))
    print(f"counted: {len(trace.kernels)} kernels, {trace.megabytes:.0f} MB")
    assert trace.kernels.count("npu_fused_infer_attention_score") == 1
    assert len(trace.kernels) <= kernels
    assert trace.megabytes <= megabytes


def test_cost_of_an_int8_block_with_the_rotation_included():
    rig.require("npu_rotate_quant")

    def megabytes(*missing):
        with torch.device("meta"):
            block = FluxSingleTransformerBlock(3072, 24, 128).bfloat16()
        with pytest.MonkeyPatch.context() as patch:
            for name in missing:
                patch.delattr(torch_npu, name)
            sd_npu.accelerate(block, kernels="ascend", compile=False, verify=False, quantize="int8")
            trace = cost(block, block_inputs(1, 512, 3072, True))
        rotations = [x for x in trace.calls if x.name in ("mm", "linear") and x.inputs[1].shape == (128, 128)]
        trace.calls = [x for x in trace.calls if "quant_matmul" not in x.name]
        return trace.megabytes + sum(y.nbytes for x in rotations for y in x.inputs + x.outputs) / 1e6

    fused, apart = megabytes(), megabytes("npu_rotate_quant", "npu_quant_matmul_gelu")
    print(f"counted: {fused:.0f} MB, and {apart:.0f} MB without the two fused operators")
    assert fused <= 0.65 * apart


@pytest.mark.parametrize(
    ("family", "frames", "megabytes"),
    [("qwen-image", 1, 840), ("wan", 21, 3730), ("wan-14b", 21, 10250), ("wan-ti2v", 21, 11000)],
)
def test_cost_of_a_qwen_image_or_wan_block(family, frames, megabytes, monkeypatch):
    """One block as its model calls it, at 1024 px, or at 21 latent frames of 1,560 tokens.

    Stock has what it would have on an NPU: one attention kernel, and npu_rms_norm wherever diffusers calls it.
    """

    def second_block():
        trace, marks = Trace(), []
        block = next(x for x in model.children() if isinstance(x, torch.nn.ModuleList))[1]

        def mark(*_):
            marks.append(len(trace.calls))

        with block.register_forward_pre_hook(mark), block.register_forward_hook(mark), trace:
            run(model, inputs)
        trace.calls = trace.calls[slice(*marks)]
        return trace

    one_kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    monkeypatch.setattr(normalization, "is_torch_npu_available", lambda: True)
    model = with_no_values(family, torch.bfloat16, "meta")
    inputs = step_inputs(model, *((64, 64) if frames == 1 else (30, 52)), frames)
    with monkeypatch.context() as patch:
        patch.setattr(
            F, "scaled_dot_product_attention", lambda query, key, value, **_: one_kernel(query, key, value)[0]
        )
        stock = second_block()
    sd_npu.accelerate(model, kernels="ascend", compile=False, verify=False)
    ours = second_block()
    print("counted:", *(f"{len(x.kernels)} kernels, {x.megabytes:.0f} MB;" for x in (stock, ours)))
    assert ours.megabytes <= megabytes < stock.megabytes


def with_no_values(family, dtype, device):
    """Qwen-Image's tables, which are no buffers, stay on the host, as after `.to(device)`."""
    if torch.__version__ < (2, 13):
        pytest.skip("accelerate's init_empty_weights fails on this torch's fake tensors")
    cls, config = workloads.RELEASES[family][:2]
    with init_empty_weights(include_buffers=False):
        model = getattr(diffusers, cls)(**config)
    for module in model.modules():
        for name, x in module.named_parameters(recurse=False):
            module._parameters[name] = torch.empty(x.shape, dtype=dtype, device=device)
        for name, x in module.named_buffers(recurse=False):
            module._buffers[name] = torch.empty(x.shape, dtype=x.dtype, device=device)
    return model


@pytest.mark.parametrize("cls", [FluxSingleTransformerBlock, FluxTransformerBlock])
def test_the_backend_costs_little_more_than_the_fused_block(cls):
    with torch.device("meta"):
        block = cls(3072, 24, 128).bfloat16()
    compiled = torch.compile(block, backend=sd_npu.Backend(kernels="ascend", graph="none"), fullgraph=True)
    with torch.no_grad():
        compiled(*(inputs := block_inputs(1, 512, 3072, True)))
    (graph,) = next(iter(sessions_of(compiled, [])[0].fused_graphs.values()))
    found = cost(graph._uncompiled, aten.examples(graph._uncompiled))
    ours = cost(sd_npu.accelerate(block, kernels="ascend", compile=False, verify=False), inputs)
    print(f"counted: {len(found.kernels)} kernels, {found.megabytes:.0f} MB through the backend")
    assert len(found.kernels) <= 1.25 * len(ours.kernels)
    assert found.megabytes <= 1.25 * ours.megabytes


def real_width(family, dtype, device="npu:0", blocks=2):
    """A model and its 1024 px input. Call it under FakeTensorMode."""
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            if family == "flux":
                model = diffusers.FluxTransformer2DModel(num_layers=blocks, num_single_layers=blocks)
                shapes = {"hidden_states": (1, 4096, 64), "img_ids": (4096, 3), "txt_ids": (512, 3), "timestep": (1,)}
                shapes |= {"encoder_hidden_states": (1, 512, 4096), "pooled_projections": (1, 768)}
            else:
                config = {"num_attention_heads": 38, "caption_projection_dim": 2432, "dual_attention_layers": (0,)}
                model = diffusers.SD3Transformer2DModel(num_layers=blocks + 1, qk_norm="rms_norm", **config)
                shapes = {"hidden_states": (2, 16, 128, 128), "timestep": (2,)}
                shapes |= {"encoder_hidden_states": (2, 333, 4096), "pooled_projections": (2, 2048)}
        return model, {name: torch.zeros(shape, device=device) for name, shape in shapes.items()}
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("family", "mask"), [("flux", None), ("flux", torch.bool), ("flux", torch.half), ("sd3.5", None)]
)
def test_nothing_reaches_the_device_that_it_cannot_take(chip, family, mask):
    """A host sync on a fake tensor raises."""
    with FakeTensorMode():
        model, inputs = real_width(family, torch.float16)
        if mask is not None:
            inputs["joint_attention_kwargs"] = {"attention_mask": torch.ones(1, 4608, dtype=mask, device="npu:0")}
        sd_npu.accelerate(model)
        with Trace() as trace:
            assert run(model, inputs).device.type == "npu"
    assert trace.offences() == set()
    assert {group["kernels"] for group in summary(model)["blocks"]} == {f"ascend {chip}"}
    assert trace.kernels.count("npu_rms_norm") == summary(model)["fusions"]["rms_norm"] > 0


@pytest.mark.parametrize("family", ["qwen-image", "wan", "wan-ti2v"])
def test_nor_does_it_with_qwen_image_and_wan(chip, family, monkeypatch):
    monkeypatch.setattr(torch, "as_tensor", lambda x, device: torch.full((), x, device=device))  # it would need a card
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = with_no_values(family, torch.float32 if chip == "310P" else torch.bfloat16, "npu:0")
        inputs = step_inputs(model, 30, 52, 1 if family == "qwen-image" else 2)
        if family == "qwen-image":
            inputs["encoder_hidden_states_mask"] = torch.ones(1, 128, dtype=torch.long, device="npu:0")
        sd_npu.accelerate(model)
        with Trace() as trace:
            assert run(model, inputs).device.type == "npu"
    assert trace.offences() == set()
    assert trace.kernels.count("npu_rms_norm") >= summary(model)["fusions"]["rms_norm"] > 0
    masks = [
        call.kwargs.get("atten_mask")
        for call in trace.calls
        if call.name.startswith("npu_") and "attention" in call.name
    ]
    assert len(set(map(id, masks))) <= 1


def test_tables_and_masks_are_prepared_once_a_forward():
    with FakeTensorMode():
        model, inputs = real_width("flux", torch.bfloat16, blocks=3)
        inputs["joint_attention_kwargs"] = {"attention_mask": torch.ones(1, 4608, dtype=torch.bool, device="npu:0")}
        sd_npu.accelerate(model)
        with Trace() as trace:
            run(model, inputs)
    tables = [call.inputs[1] for call in trace.calls if call.name == "npu_rotary_mul"]
    masks = [call.kwargs["atten_mask"] for call in trace.calls if "attention" in call.name]
    assert (len(tables), len(masks)) == (12, 6)
    assert len(set(map(id, tables))) == len(set(map(id, masks))) == 1
    assert tables[0].dtype == torch.bfloat16  # or the kernel would cast it on every call


def test_float64_tables_and_channels_last_stop_at_the_host():
    with FakeTensorMode():
        x, table = torch.ones(1, 8, 2, 128, device="npu:0"), torch.ones(8, 128, dtype=torch.float64)
        with Trace() as trace:
            assert sd_npu.ops.rope(x, table, table).device == x.device
            assert sd_npu.ops.channels_last(x).is_contiguous()
    assert trace.offences() == set()
    assert "npu_rotary_mul" in trace.kernels


def test_under_transfer_to_npu_cuda_takes_the_npu_path():
    """In a process of its own, since that import rewrites torch."""
    script = """
import torch, sd_npu.api
from torch_npu.contrib import transfer_to_npu
from torch._subclasses import FakeTensorMode
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock
with FakeTensorMode(), torch.no_grad():
    torch.set_default_dtype(torch.bfloat16)
    x = torch.zeros(1, 8, 256, device="cuda:0")
    with torch.device(x.device):
        block = sd_npu.accelerate(FluxSingleTransformerBlock(256, 2, 128))
    block(x, x, torch.zeros(1, 256, device="cuda:0"))
print(x.is_cuda, sd_npu.report(block).blocks[0].kernels)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.stdout.splitlines()[-1:] == ["True ascend A2"], result.stderr[-3000:]


@pytest.mark.parametrize("family", ["wan", "wan-14b"])
def test_nor_does_it_with_sparse_attention_and_what_that_costs(family):
    def traced(**options):
        with Trace() as trace:
            run(sd_npu.accelerate(model, **options), inputs)
        return trace

    with FakeTensorMode(allow_non_fake_inputs=True):
        model = with_no_values(family, torch.bfloat16, "npu:0")
        del model.blocks[1:]
        inputs = step_inputs(model, 30, 52, 21)
        dense, sparse = traced(), traced(attention="sparse")
    print(
        f"counted: {len(sparse.kernels) - len(dense.kernels)} more kernels, {sparse.megabytes - dense.megabytes:.0f} MB"
    )
    assert sparse.offences() == set()
    assert "npu_block_sparse_attention" in sparse.kernels
    assert max(x.numel() for call in sparse.calls for x in call.outputs) < 32760**2 / 2


def test_what_sparse_attention_adds_to_a_wan_block_over_a_request():
    def traced(**options):
        sd_npu.accelerate(model, **options)
        with Trace() as trace, sd_npu.cached_steps(sigmas) as steps:
            for _ in steps:
                run(model, inputs)
        return trace

    sigmas = [1 - x / 20 for x in range(21)]
    with torch.device("meta"):
        model = diffusers.WanTransformer3DModel(num_layers=1, num_attention_heads=12, ffn_dim=8960).bfloat16()
    inputs = step_inputs(model, 30, 52, 21)
    dense, sparse = traced(kernels="ascend"), traced(kernels="ascend", attention="sparse")
    kernels, megabytes = (len(sparse.kernels) - len(dense.kernels)) / 20, (sparse.megabytes - dense.megabytes) / 20
    print(f"counted: {kernels:.0f} more kernels, {megabytes:.0f} MB")
    assert sparse.kernels.count("npu_block_sparse_attention") == 16
    assert kernels <= 150
    assert megabytes <= 3000


@pytest.mark.parametrize(("precision", "share"), [(torch.bfloat16, 0.45), (torch.float32, 0.67)], ids=str)
def test_the_traffic_of_wans_decoder_outside_its_convolutions(precision, share):
    def megabytes(frames):
        with torch.no_grad(), Trace() as trace:
            vae.decode(torch.empty(1, 16, frames, 60, 104, dtype=precision, device="meta"))
        trace.calls = [x for x in trace.calls if "conv" not in x.name]
        return trace.megabytes

    with torch.device("meta"):
        vae = diffusers.AutoencoderKLWan().to(precision).eval()
    stock = megabytes(4)
    sd_npu.accelerate(vae, kernels="ascend")
    print(f"counted: {(ours := megabytes(4)):.0f} MB of stock's {stock:.0f} MB")
    assert ours <= share * stock
