"""A `Lambda` counts by all that it computes with, and by nothing that differs between processes."""

import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

import warpfeed as wf
from warpfeed import datasets, ops
from warpfeed.offline.functions import hash_function

# Each function depends on VALUE in its own way.
PROGRAM = """
import dataclasses, enum, functools, logging, threading, types, warnings
import numpy as np
import torch

def make_closure(value):
    return lambda x: x * value

def scale(x, factor):
    return x * factor

def recurse(x, depth=2):
    return recurse(x, depth - 1) if depth else x * VALUE

class Scale:
    def __init__(self, factor):
        self.factor, self.lock, self.log, self.owner = factor, threading.Lock(), logging.getLogger("a"), self
        self.names, self.marker = {"owl", "wren", "jay", "hen"}, object()
    def __call__(self, x):
        return x * self.factor

class ClassAttribute(Scale):
    __slots__ = ()
    offset = VALUE
    @staticmethod
    def helper(): pass

@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    mode: enum.Enum
    weights: torch.Tensor
    def __call__(self, x):
        return x * self.weights.sum()

def make_model(dtype=torch.float32, is_training=False, bias=VALUE):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1), torch.nn.BatchNorm2d(3))
    model[1].running_mean[1] = bias
    return model.to(dtype).train(is_training)

def add_hook(model):
    model.register_forward_hook(lambda module, inputs, output: output * VALUE)
    return model

Mode = enum.Enum("Mode", "a b")
table = np.zeros(5000)
table[2500] = VALUE
config = types.ModuleType("config")
config.factor, config.unused = VALUE, id(config)
with warnings.catch_warnings(action="ignore"):
    traced = torch.jit.trace(make_model(), torch.zeros(1, 3, 2, 2))

functions = {
    "closure": make_closure(VALUE),
    "nested closure": make_closure([{"a": make_closure(VALUE)}]),
    "constant": eval(f"lambda x: x * {VALUE}"),
    "default": lambda x, factor=VALUE: x * factor,
    "keyword default": lambda x, *, factor=VALUE: x * factor,
    "global": lambda x: [row * VALUE for row in x],
    "global of a helper": lambda x: recurse(x),
    "array": lambda x: x * table.sum(),
    "module attribute": lambda x: x * config.factor,
    "partial": functools.partial(scale, factor=VALUE),
    "builtin": functools.partial([torch.mul, torch.add][VALUE - 2], other=2),
    "cached": functools.cache(make_closure(VALUE)),
    "decorated": torch.no_grad()(make_closure(VALUE)),
    "object": Scale(VALUE),
    "bound method": Scale(VALUE).__call__,
    "tensor method": torch.tensor(VALUE).mul,
    "class attribute": ClassAttribute(1),
    "dataclass": Settings(Mode.a, torch.from_numpy(table)),
    "enum": Settings(Mode(VALUE - 1), torch.ones(())),
    "module": make_model(),
    "bfloat16 module": make_closure(make_model(torch.bfloat16)),
    "training mode": make_model(is_training=VALUE == 2, bias=0),
    "hook": add_hook(make_model(bias=0)),
    "TorchScript": traced,
}
"""


def compute_hashes(value):
    exec(PROGRAM, variables := vars(ModuleType("recipe")) | {"VALUE": value, "__name__": __name__})
    return {name: hash_function(function) for name, function in variables["functions"].items()}


def test_hash_changes_with_each_dependency():
    first, second = compute_hashes(2), compute_hashes(3)
    assert [name for name in first if first[name] == second[name]] == []
    assert compute_hashes(2) == first


def test_hash_is_equal_in_a_new_process():
    program = f"import {__name__} as tests; print(tests.compute_hashes(2))"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    output = subprocess.check_output(
        [sys.executable, "-c", program], cwd=Path(__file__).parent, env=environment
    )
    assert eval(output) == compute_hashes(2)


def test_preprocess_refuses_a_function_that_differs_only_on_later_samples(tmp_path):
    images = np.zeros((64, 8, 8, 3), np.uint8)
    images[32:] = 255

    def run_job(maximum):
        recipe = [ops.Resize((8, 8)), ops.Lambda(lambda batch: batch.clamp(max=maximum))]
        return wf.preprocess(datasets.Arrays(images), recipe, tmp_path, format="npy", device="cpu")

    assert (run_job(0.9).written, run_job(0.9).written) == (1, 0)
    with pytest.raises(FileExistsError, match="other settings: ops"):
        run_job(0.5)
