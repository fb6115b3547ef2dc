"""The operators' right results, from torch in float64, and the tensors to try them on. All are NCHW."""

import math

import torch
from hypothesis import settings
from hypothesis import strategies as st
from torch.nn import functional as F

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
# Relative to each value, and for sums that cancel, to the largest.
TOLERANCES = {
    torch.float64: (1e-12, 1e-12),
    torch.float32: (1e-5, 2e-6),
    torch.float16: (2**-11, 2e-6),
    torch.bfloat16: (2**-8, 2e-6),
}

ACTIVATIONS = {
    "passthru": lambda z, a, b, c: z,
    "logistic": lambda z, a, b, c: 1 / (1 + (-z).exp()),
    "tanh": lambda z, a, b, c: b * (a * z).tanh(),
    "relu": lambda z, a, b, c: z.where(z > 0, 0),
    "softrelu": lambda z, a, b, c: z.logaddexp(z * 0),
    "abs": lambda z, a, b, c: z.abs(),
    "power": lambda z, a, b, c: ((a + b * z) ** c).where(a + b * z > 2**-52, 0),
    "clipped_relu": lambda z, a, b, c: z.where(z > 0, 0).clamp(max=a),
    "leaky_relu": lambda z, a, b, c: z.where(z > 0, a * z),
    "elu": lambda z, a, b, c: z.where(z > 0, a * z.expm1()),
    "swish": lambda z, a, b, c: z / (1 + (-a * z).exp()),
}

layouts = st.sampled_from(["NCHW", "NHWC"])
storages = st.sampled_from(["plain", "plain", "other order", "offset", "sliced"])
few_examples = settings(max_examples=settings().max_examples // 2)  # where each case compiles a kernel


def counting(*shape, device="cpu", dtype=torch.float32):
    return torch.arange(1, math.prod(shape) + 1, device=device).to(dtype).view(shape)


def noise(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(math.prod(shape) + seed)
    return torch.randn(shape, generator=generator).to(dtype)


def stored(x, device, layout="NCHW", storage="plain"):
    """`x` with the axes of `layout`, lying in memory in one of the ways that `storages` names."""
    x = x.to(device)
    if storage == "other order":
        return (
            x.contiguous().movedim(1, -1)
            if layout == "NHWC"
            else x.movedim(1, -1).contiguous().movedim(-1, 1)
        )
    x = (x.movedim(1, -1) if layout == "NHWC" else x).contiguous()
    if storage == "offset":
        return x.new_zeros(x.numel() + 1)[1:].view(x.shape).copy_(x)
    if storage == "sliced":
        return x.new_zeros([size + 2 for size in x.shape])[(slice(1, -1),) * x.ndim].copy_(x)
    return x


def assert_close(actual, expected, layout="NCHW", dtype=None, roundings=1):
    """`expected` is exact. `actual` may be off by float32 arithmetic, and so many roundings to its dtype."""
    assert actual.dtype == (dtype or actual.dtype)
    expected = torch.as_tensor(expected, dtype=torch.float64).detach().cpu()
    relative, of_largest = TOLERANCES[actual.dtype]
    largest = expected.nan_to_num(0, 0, 0).abs().max().clamp(min=1).item()
    actual = actual.detach().cpu().double()
    torch.testing.assert_close(
        actual.movedim(-1, 1) if layout == "NHWC" else actual,
        expected,
        rtol=relative,
        atol=largest * (of_largest + (roundings - 1) * relative),
        equal_nan=True,
    )


def activate(z, activation):
    if activation is None:
        return z
    return ACTIVATIONS[activation.name](z, *(*activation.parameters, 0, 0, 0)[:3])


def instance_norm(x, weight=None, bias=None, eps=1e-5):
    values = x.double().reshape(*x.shape[:2], -1)
    mean = values.mean(2, keepdim=True)
    inverse_std = ((values - mean).square().mean(2, keepdim=True) + torch.tensor(eps).item()) ** -0.5
    y = (values - mean) * inverse_std
    y = y * (1 if weight is None else weight[:, None]) + (0 if bias is None else bias[:, None])
    return y.view(x.shape), mean.flatten(), inverse_std.flatten()


def batch_norm(x, mean, var, weight=None, bias=None, eps=1e-5, activation=None):
    z = (x.double() - mean) / (var.double() + eps).sqrt()
    return activate(z * (1 if weight is None else weight) + (0 if bias is None else bias), activation)


def pads(padding, sizes, taps, stride, dilation):
    """Top, bottom, left and right."""
    if padding == "same":
        dilation = [dilation] * 2 if isinstance(dilation, int) else dilation
        totals = [
            max((math.ceil(n / s) - 1) * s + d * (k - 1) + 1 - n, 0)
            for n, k, s, d in zip(sizes, taps, stride, dilation, strict=True)
        ]
        return [part for total in totals for part in (total // 2, total - total // 2)]
    if padding == "valid" or isinstance(padding, int):
        return [0 if padding == "valid" else padding] * 4
    return padding if len(padding) == 4 else [padding[0], padding[0], padding[1], padding[1]]


def conv2d(x, weight, bias=None, stride=(1, 1), padding=0, dilation=(1, 1), groups=1, activation=None):
    top, bottom, left, right = pads(padding, x.shape[2:], weight.shape[2:], stride, dilation)
    padded = F.pad(x.double(), (left, right, top, bottom))
    z = F.conv2d(padded, weight.double(), None, stride, 0, dilation, groups)
    return activate(z if bias is None else z + bias[:, None, None], activation)


def conv_transpose2d(
    x,
    weight,
    bias=None,
    stride=(1, 1),
    padding=0,
    dilation=(1, 1),
    groups=1,
    activation=None,
    output_padding=(0, 0),
):
    top, bottom, left, right = pads(padding, x.shape[2:], weight.shape[2:], stride, dilation)
    z = F.conv_transpose2d(x.double(), weight.double(), None, stride, 0, 0, groups, dilation)
    z = F.pad(z, (0, output_padding[1], 0, output_padding[0]))
    z = z[:, :, top : max(z.shape[2] - bottom, 0), left : max(z.shape[3] - right, 0)]
    return activate(z if bias is None else z + bias[:, None, None], activation)
