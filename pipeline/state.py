"""A loader's saved state. It holds plain values only, so that JSON and `torch.load` take it."""

from collections.abc import Mapping
from typing import Any

from warpfeed.passes import Position

VERSION = 2

_VERSION_1_DEFAULTS: dict[str, Any] = {"attempt": 0, "rank": None, "dataset": "", "even_batches": None}
_ALWAYS = "samples", "world_size"  # the other settings matter only in mid-epoch


def encode_state(seed: int, position: Position, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {"version": VERSION, "seed": seed, **position._asdict(), **settings}


def decode_state(state: Mapping[str, Any], settings: Mapping[str, Any]) -> tuple[Position, dict[str, Any]]:
    """Return the position, and the state with this version's keys, if it suits `settings`."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("This is not a state from warpfeed's Loader.state_dict().")
    if state["version"] not in (1, VERSION):
        raise ValueError(
            f"The state has format version {state['version']!r}, but this warpfeed reads 1 to {VERSION}."
        )
    state = (_VERSION_1_DEFAULTS if state["version"] == 1 else {}) | dict(state)
    for name in "seed", *Position._fields:
        if type(state.get(name)) is not int or (name != "epoch" and not 0 <= state[name] < 2**64):
            raise ValueError(f"The state is damaged: its {name} is {state.get(name)!r}.")
    for name, value in settings.items():
        if (state["step"] or name in _ALWAYS) and state.get(name) != value:
            raise make_mismatch_error(state, f"{name}={state.get(name)!r}, but this loader has {value!r}")
    return Position(*(state[name] for name in Position._fields)), state


def make_mismatch_error(state: Mapping[str, Any], difference: str) -> ValueError:
    return ValueError(
        f"The state was saved with {difference}. "
        f"To begin that epoch again instead, call set_epoch({state['epoch']})."
    )
