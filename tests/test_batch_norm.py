import oracles
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import ACTIVATIONS, FLOATS, assert_close, counting, layouts, noise, storages, stored

from warpfeed.ops import Activation
from warpfeed.ops.functional import batch_norm


def create_activation(name, *parameters):
    return Activation(name, *parameters[: len(Activation(name).parameters)])


def activated(values, activation, place):
    zero, one = torch.zeros(1, device=place), torch.ones(1, device=place)
    x = torch.tensor(values, dtype=torch.float32, device=place).view(1, 1, 1, -1)
    return batch_norm(x, zero, one, eps=0, activation=activation).flatten()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("PASSTHRU", [-2, 0, 3]),
        ("PASTHRU", [-2, 0, 3]),
        ("LOGISTIC", [0.1192029, 0.5, 0.9525741]),
        ("TANH", [-1.5231883, 0, 1.8102965]),
        ("RELU", [0, 0, 3]),
        ("SOFTRELU", [0.1269280, 0.6931472, 3.0485874]),
        ("Abs", [2, 0, 3]),
        ("POWER", [0, 0.125, 274.625]),
        ("CLIPPEDRELU", [0, 0, 0.5]),
        ("LEAKYRELU", [-1, 0, 3]),
        ("elu", [-0.4323324, 0, 3]),
    ],
)
def test_worked_activations(place, name, expected):
    actual = activated([-2, 0, 3], create_activation(name, 0.5, 2, 3), place)
    torch.testing.assert_close(actual, actual.new_tensor(expected), rtol=1e-5, atol=1e-5)


def test_activations_at_their_edges_and_defaults(place):
    assert_close(activated([-3, 0, 3], Activation("power", 0, 1, 2), place), [0, 0, 9])
    assert_close(activated([-3, 0, 3], Activation("power", 0, 1, 0), place), [0, 0, 1])
    assert_close(activated([1e-7], "power", place) * 1e7, [1])
    assert_close(activated([100, -100], "softrelu", place), [100, 0])
    assert_close(activated([-2, 0.5], "tanh", place), torch.tensor([-2, 0.5]).tanh())
    assert_close(activated([-2, 7], "relu6", place), [0, 6])


@pytest.mark.parametrize(
    ("name", "parameter"), [("relu", "alpha"), ("sigmoid", "alpha"), ("elu", "beta"), ("tanh", "gamma")]
)
def test_activation_rejects_parameter_that_its_formula_lacks(name, parameter):
    with pytest.raises(ValueError, match=f"'{name}' has no parameter {parameter}.*power"):
        Activation(name, **{parameter: 0.1})


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_over_their_range(place, name):
    values = [*(noise(500) * 4).tolist(), -200, -87.5, -30, -1e-6, 1e-6, 30, 200]
    activation = create_activation(name, 0.7, 1.3, 1.7)
    expected = oracles.activate(torch.tensor(values).double(), activation)
    torch.testing.assert_close(
        activated(values, activation, place).cpu(), expected.float(), rtol=1e-5, atol=1e-6
    )
    assert activated([torch.nan], activation, place).isnan()


def test_worked_examples(place):
    def values(shape, *rows):
        return (torch.tensor(row, dtype=torch.float32, device=place).view(shape) for row in rows)

    x = counting(1, 2, 1, 2, device=place)
    spatial = [*values((1, 2, 1, 1), [1.5, 3], [0.25, 4], [2, -1], [0, 0.25])]
    assert_close(batch_norm(x, *spatial).flatten(), [-1.99996, 1.99996, 0.25, -0.2499994])
    assert_close(batch_norm(x, *spatial, activation="relu").flatten(), [0, 1.99996, 0.25, 0])
    each = values(x.shape, [2, 0, 5, 0], [1, 4, 16, 64], [1, 2, 3, 4], [1] * 4)
    assert batch_norm(x, *each, eps=0).flatten().tolist() == [0, 3, -0.5, 3]


@given(
    shape=st.tuples(st.integers(1, 9), st.integers(1, 9) | st.just(16), *[st.integers(1, 12)] * 2),
    spatial=st.booleans(),
    given=st.tuples(st.booleans(), st.booleans()),
    activation=st.sampled_from([None, Activation("relu"), Activation("elu", 0.5)]),
    dtype=st.sampled_from(FLOATS),
    layout=layouts,
    storage=storages,
)
def test_any_shape(place, shape, spatial, given, activation, dtype, layout, storage):
    x = noise(*shape, dtype=dtype)
    mean, var, *affine = noise(4, 1, shape[1], *((1, 1) if spatial else shape[2:]))
    parameters = [
        mean,
        var.abs() + 0.01,
        *(p if used else None for p, used in zip(affine, given, strict=True)),
    ]
    placed = (None if p is None else stored(p, place, layout, storage) for p in parameters)
    y = batch_norm(stored(x, place, layout, storage), *placed, activation=activation, layout=layout)
    assert_close(y, oracles.batch_norm(x, *parameters, activation=activation), layout, dtype)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": torch.zeros(2, 3, 4)}, ValueError, "4 axes"),
        ({"x": torch.zeros(2, 3, 4, 5).int()}, TypeError, "x must be"),
        ({"mean": torch.zeros(1, 3, 4, 1)}, ValueError, r"mean must have the shape .* or \(1, 3, 4, 5\)"),
        ({"var": torch.ones(1, 3, 4, 5)}, ValueError, r"var must have the shape \(3,\)"),
        ({"weight": torch.ones(3).bfloat16()}, TypeError, "weight must be torch.float32 or torch.float16"),
        ({"bias": [1, 2, 3]}, TypeError, "same kind as x"),
        ({"activation": "gelu"}, ValueError, "activation must be one of"),
        ({"layout": "nchw"}, ValueError, "layout"),
        ({"eps": -1}, ValueError, "eps"),
        ({"eps": float("nan")}, ValueError, "eps"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=message):
        batch_norm(
            **{"x": torch.zeros(2, 3, 4, 5).half(), "mean": torch.zeros(3), "var": torch.ones(3)} | options
        )
