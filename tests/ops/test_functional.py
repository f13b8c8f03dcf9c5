import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import sd_npu
from sd_npu import ops
from tests import models, operators
from tests.operators import noise


class TestOperators(operators.OperatorContract):
    @pytest.fixture(params=["auto", "torch"])
    def kernels(self, request):
        return request.param

    @pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
    def dtype(self, request):
        return request.param


@pytest.mark.parametrize(("dims", "layout"), [(4, torch.channels_last), (5, torch.channels_last_3d)])
def test_channels_last_is_given_where_the_device_takes_it(device, dims, layout):
    x = noise(*range(2, 2 + dims))
    converted = ops.channels_last(x)
    assert torch.equal(converted, x)
    assert converted.is_contiguous(memory_format=torch.contiguous_format if device.type == "npu" else layout)
    assert ops.channels_last(converted, kernels="ascend").is_contiguous()
    assert ops.channels_last(noise(2, 3).T).is_contiguous()


def test_gradients_flow_through_operators_that_have_inference_kernels():
    query, weight = noise(1, 20, 2, 32, dtype=torch.bfloat16), noise(32, dtype=torch.bfloat16).requires_grad_()
    cos, sin, _ = operators.tables("interleaved", 20, 32)
    gradients = []
    for kernels in ("auto", "torch"):
        key = ops.rms_norm_rope(query, weight, cos, sin, kernels=kernels)
        gradients += torch.autograd.grad(ops.attention(query, key, query, kernels=kernels).sum(), weight)
    assert gradients[0].abs().sum() > 0
    assert torch.equal(*gradients)


def test_operators_trace_into_a_users_graph():
    x, weight = noise(1, 20, 2, 32), noise(32)
    cos, sin = (table.float().to(x.device) for table in operators.tables("half", 20, 32)[:2])

    def block(x):
        return ops.fast_gelu(ops.attention(ops.rms_norm_rope(x, weight, cos, sin, mode="half"), x, x))

    torch.testing.assert_close(torch.compile(block, backend="eager", fullgraph=True)(x), block(x))


X, TABLE = torch.ones(2, 3, 4, 8), torch.ones(3, 8)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ops.rms_norm(X, torch.ones(4)), r"shaped \(8,\)"),
        (lambda: ops.rms_norm(X, kernels="cuda"), "'auto', 'ascend', 'torch'"),
        (lambda: ops.rope(X, TABLE, TABLE, "interleave"), "'interleaved', 'half'"),
        (lambda: ops.rope(X, TABLE[:, :4], TABLE[:, :4]), r"shaped \(3, 8\)"),
        (lambda: ops.rope(X[0], TABLE, TABLE), "batch, tokens, heads"),
        (lambda: ops.rope(X, TABLE * 1j, TABLE), "must be real"),
        (lambda: ops.gelu(X, "fast"), "'none', 'tanh'"),
        (lambda: ops.attention(X, X[:, :, :2], X[:, :, :2]), "differ only"),
        (lambda: ops.attention(X, X.half(), X), "one dtype"),
        (lambda: ops.attention(X, X, X, torch.ones(2, 3).long()), "bool"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(sd_npu.OptionError, match=cause):
        call()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", [lambda f, x: make_fx(f)(*x), lambda f, x: torch.jit.trace(f, x, check_trace=False)])
@torch.no_grad()
def test_a_tracer_records_the_operator(tracer):
    first, second = ([noise(1, 40, 1, 32) for _ in range(3)] for _ in range(2))
    traced = tracer(lambda q, k, v: ops.attention(q, k, v), tuple(first))
    torch.testing.assert_close(traced(*second), ops.attention(*second, kernels="torch"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_long_run_of_scores_that_are_minus_infinity(dtype):
    query, key, value = (noise(1, 1100, 1, 32, dtype=dtype).abs() for _ in range(3))
    key[:, :1024, :, 3] = -torch.inf
    assert models.error(ops.attention(query, key, value), ops.attention(query, key[:, 1024:], value[:, 1024:])) < 1e-2


def test_a_modulation_goes_by_the_sample_whatever_the_inputs_rank():
    x, vector = noise(2, 3, 2, 8), noise(2, 8)
    for given in (vector, vector[:, None]):
        want = ops.ada_layer_norm(x.flatten(1, 2), given, given).view(x.shape)
        torch.testing.assert_close(ops.ada_layer_norm(x, given, given), want)
        torch.testing.assert_close(ops.gated_residual(x, given, x), x + vector[:, None, None] * x)
    with pytest.raises(sd_npu.OptionError, match="all the axes"):
        ops.gated_residual(x, noise(2, 2, 8), x)
