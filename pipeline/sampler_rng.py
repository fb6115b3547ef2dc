"""Giving a user's sampler private random generators, so that its order follows from seeds alone."""

import copy
import hashlib
import os
import pickle
import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils import data

from warpfeed.sampler_tree import RANDOM_SAMPLER_TYPES, SamplerTree

GLOBAL_GENERATOR_COUNT = 3  # of torch, NumPy and Python. Their seeds come first in a list of seeds.

sampler_lock = threading.RLock()  # held while a sampler or a global generator is modified
os.register_at_fork(after_in_child=sampler_lock._at_fork_reinit)  # type: ignore[attr-defined]


def compute_global_seeds(loader_seed: int, is_seed_explicit: bool) -> list[int]:
    """Derive seeds that two ranks share exactly if they seeded that library's global generator alike.

    A `loader_seed` that came from torch's generator says nothing about the other two.
    """
    with sampler_lock:
        salt, (_, numpy_state, python_state) = loader_seed * is_seed_explicit, _get_global_states()
        return [
            _hash_value(loader_seed, torch.initial_seed()),
            _hash_value(salt, numpy_state),
            _hash_value(salt, python_state),
        ]


def compute_attribute_seeds(tree: SamplerTree) -> list[int]:
    """Derive a seed from each generator that a sampler holds."""
    with sampler_lock:
        generators = [getattr(*attribute) for attribute in tree.generator_attributes]
        return [
            g.initial_seed() if isinstance(g, torch.Generator) else _hash_value(_get_state(g))
            for g in generators
        ]


class PrivateGenerators:
    """The generators of one pass. They stand in for the sampler's own and the global ones while installed."""

    def __init__(self, tree: SamplerTree, seeds: Sequence[int]) -> None:
        torch_seed, numpy_seed, python_seed, *attribute_seeds = seeds
        private: dict[int, Any] = {}  # samplers that share a generator also share its stand-in
        self._attributes: list[tuple[Any, str, Any]] = []
        for (owner, name), seed in zip(tree.generator_attributes, attribute_seeds, strict=True):
            original = getattr(owner, name)
            self._attributes.append(
                (owner, name, private.setdefault(id(original), _create_like(original, seed)))
            )
        self._global_states: tuple[Any, ...] | None = None
        if tree.is_from_torch:  # these take a generator, so other threads never see the global ones change
            self._attributes += [
                (sampler, "generator", _create_default_generator(sampler, torch_seed))
                for sampler in tree.samplers
                if isinstance(sampler, RANDOM_SAMPLER_TYPES) and sampler.generator is None
            ]
        else:
            self._global_states = (
                _get_state(torch.Generator().manual_seed(torch_seed)),
                _get_state(np.random.RandomState(numpy_seed % 2**32)),
                _get_state(random.Random(python_seed)),
            )
        self.are_used = bool(self._attributes)

    @contextmanager
    def install_generators(self) -> Iterator[None]:
        with sampler_lock, ExitStack() as stack:
            for owner, name, generator in self._attributes:
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, generator)
            if self._global_states:
                stack.callback(self._restore_globals, _get_global_states())
                _set_global_states(self._global_states)
            yield

    def _restore_globals(self, original_states: tuple[Any, ...]) -> None:
        states = _get_global_states()
        self.are_used |= states != self._global_states
        self._global_states = states
        _set_global_states(original_states)


def _create_like(generator: Any, seed: int) -> Any:
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).manual_seed(seed)
    if isinstance(generator, np.random.Generator):
        return np.random.Generator(type(generator.bit_generator)(seed))
    private = copy.copy(generator)
    private.seed(seed % 2**32)
    return private


def _create_default_generator(sampler: Any, seed: int) -> torch.Generator:
    """Create the generator that `sampler` would draw from if the global one had `seed`."""
    generator = torch.Generator().manual_seed(seed)
    if isinstance(sampler, data.RandomSampler):  # it seeds a generator of its own from the global one
        generator.manual_seed(
            int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))
        )
    return generator


def _get_state(generator: Any) -> Any:
    """Return a state that `==` compares."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random) or generator is random:
        return generator.getstate()
    is_modern = isinstance(generator, np.random.Generator)
    return pickle.dumps(generator.bit_generator.state if is_modern else generator.get_state(legacy=False))


def _get_global_states() -> tuple[Any, ...]:
    return tuple(map(_get_state, (torch.default_generator, np.random, random)))


def _set_global_states(states: tuple[Any, ...]) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(states[0]), dtype=torch.uint8))
    np.random.set_state(pickle.loads(states[1]))
    random.setstate(states[2])


def _hash_value(*values: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(values).encode()).digest()[:8])
