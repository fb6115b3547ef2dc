"""What all operators promise: kinds of arrays, order in memory, streams, gradients and size."""

import oracles
import pytest
import torch
from oracles import assert_close, noise, stored

from warpfeed.ops import Activation
from warpfeed.ops.functional import (
    batch_norm,
    conv2d,
    conv2d_backward,
    conv_transpose2d,
    crop_mirror_normalize,
    depthwise_conv2d,
    instance_norm,
)

# Each takes three-channel images, a (3, 3, 3, 3) filter, three positive values, and a layout.
CALLS = {
    "instance_norm": lambda x, w, v, **o: instance_norm(x, v, bias=v, **o),
    "batch_norm": lambda x, w, v, **o: batch_norm(x, v, v, activation="relu", **o),
    "conv2d": lambda x, w, v, **o: conv2d(x, w, padding=1, **o),
    "wide conv2d": lambda x, w, v, **o: conv2d(
        x, w, padding=(1, 600), dilation=(1, 600), activation="abs", **o
    ),
    "depthwise_conv2d": lambda x, w, v, **o: depthwise_conv2d(x, w[:, :1], padding="same", **o),
    "conv2d_backward": lambda x, w, v, **o: conv2d_backward(x, w, x, padding=1, **o)[0],
    "conv_transpose2d": lambda x, w, v, **o: conv_transpose2d(x, w, padding=1, **o),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def operands(device, dtype=torch.float32):
    return noise(3, 3, 3, 3).to(device, dtype), noise(3).abs().to(device)


@each_call
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("storage", ["plain", "other order"])
def test_results_lie_in_memory_as_inputs_do(place, call, layout, storage):
    x = stored(noise(2, 3, 5, 8), place, layout, storage)
    assert call(x, *operands(place), layout=layout).stride() == x.stride()


@pytest.mark.parametrize("name", CALLS)
def test_an_empty_batch(place, name):
    assert CALLS[name](torch.empty(0, 3, 5, 8, device=place), *operands(place)).shape == (0, 3, 5, 8)


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("instance_norm", lambda x, w, v: oracles.instance_norm(x, v, v)[0]),
        (
            "batch_norm",
            lambda x, w, v: oracles.batch_norm(x, *[v[:, None, None]] * 2, activation=Activation("relu")),
        ),
        ("conv_transpose2d", lambda x, w, v: oracles.conv_transpose2d(x, w, padding=1)),
    ],
)
def test_no_operator_drops_a_gradient(place, name, oracle):
    x, dy = noise(2, 3, 5, 8).requires_grad_(), noise(2, 3, 5, 8, seed=1)
    [actual] = torch.autograd.grad(CALLS[name](x.to(place), *operands(place)), x, dy.to(place))
    assert_close(actual, torch.autograd.grad(oracle(x, *operands("cpu")), x, dy.double())[0])


@each_call
def test_autocast_changes_nothing(place, call):
    arguments = noise(2, 3, 5, 8).to(place), *operands(place)
    expected = call(*arguments)
    with torch.autocast(place):
        assert torch.equal(call(*arguments), expected)


@each_call
def test_inside_torch_compile(place, launches, call):
    arguments = noise(2, 3, 5, 8).to(place), *operands(place)
    expected, count = call(*arguments) + 1, len(launches)
    assert torch.equal(torch.compile(lambda *a: call(*a) + 1, backend="aot_eager")(*arguments), expected)
    assert len(launches) == 2 * count


@pytest.mark.gpu
@each_call
def test_on_the_callers_stream_and_in_a_graph(call):
    source, others = noise(2, 3, 128, 128).cuda(), operands("cuda")
    expected, x, graph = call(source, *others), torch.zeros_like(source), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert torch.equal(call(x.copy_(source), *others), expected)
    with torch.cuda.graph(graph):
        y = call(x, *others)
    for scale in 3, 1:
        x.copy_(source**scale)
        graph.replay()
    assert torch.equal(y, expected)


@pytest.mark.gpu
@each_call
@pytest.mark.parametrize("own_stream", [False, True])
def test_cupy_arrays(call, own_stream):
    import cupy

    tensors = noise(2, 3, 40, 40).cuda(), *operands("cuda")
    expected = call(tensors[0].flip(3), *tensors[1:]).cpu().numpy()
    source, *others = map(cupy.asarray, tensors)
    with cupy.cuda.Stream(non_blocking=True) if own_stream else cupy.cuda.Stream.null as stream:
        x = cupy.zeros_like(source)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr) if own_stream else None):
            torch.cuda._sleep(10**8)
        x[:] = source
        y = call(x[..., ::-1], *others)
        torch.full_like(tensors[0], 7)  # would take the result's memory, had that been freed
        assert isinstance(y, cupy.ndarray)
        assert (y.get() == expected).all()


@pytest.mark.gpu
def test_cupy_arrays_are_not_copied(monkeypatch):
    import cupy

    from warpfeed.ops.cuda.gpu import Gpu

    addresses, run = [], Gpu.run
    monkeypatch.setattr(Gpu, "run", lambda gpu, *values: addresses.extend(values[2:5]) or run(gpu, *values))
    x, mirror = cupy.arange(6, dtype=cupy.uint8).reshape(1, 1, 2, 3), cupy.ones(1, cupy.int8)
    y = crop_mirror_normalize(x, mean=cupy.ones(3), mirror=mirror, layout="NHWC", dtype=cupy.float16)
    assert addresses == [x.data.ptr, mirror.data.ptr, y.data.ptr]
    assert (y.dtype, y.ravel().tolist()) == (cupy.float16, [2, 3, 4, -1, 0, 1])
    assert all(isinstance(part, cupy.ndarray) for part in instance_norm(y, return_stats=True))


def huge(*shape):
    """Past 2^32 elements, so that neither a signed nor an unsigned index would reach its end."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB of free GPU memory")
    x = torch.empty(shape, dtype=torch.float16, device="cuda")
    assert x.numel() > 1 << 32
    return x.normal_(generator=torch.Generator("cuda").manual_seed(0))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CALLS if name != "wide conv2d"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_huge_batches(name, layout):
    x, others = (
        huge(*((22_000, 3, 256, 256) if layout == "NCHW" else (22_000, 256, 256, 3))),
        operands("cuda", torch.float16),
    )
    y = CALLS[name](x, *others, layout=layout)
    for images in slice(0, 2), slice(10_922, 10_924), slice(-2, None):
        assert torch.equal(y[images], CALLS[name](x[images], *others, layout=layout))


@pytest.mark.gpu
def test_a_huge_image():
    x = huge(1, 1, 66_000, 65_536)
    x[:, :, -1000:] += 8
    weight, end = noise(1, 1, 3, 3).cuda().half(), x[:, :, -4:]
    assert torch.equal(conv2d(x, weight)[:, :, -2:], conv2d(end, weight))

    squares = sum(rows.double().square().sum() for rows in x.split(1000, 2))
    _, dweight = conv2d_backward(x, weight, x * 2**-20, padding=1, needs=(False, True))
    torch.testing.assert_close(dweight[0, 0, 1, 1].double(), squares * 2**-20, rtol=5e-3, atol=0)

    mean = sum(rows.double().sum() for rows in x.split(1000, 2)) / x.numel()
    assert_close(
        instance_norm(x)[:, :, -4:], (end.double() - mean) / (squares / x.numel() - mean**2 + 1e-5).sqrt()
    )

    pixels = x.view(torch.uint8)[..., :65_536].movedim(1, -1)
    y = crop_mirror_normalize(pixels, mirror=[True], dtype=torch.float16)
    assert torch.equal(y[0, 0, -2:], pixels[0, -2:, :, 0].flip(1).half())
