"""Rejecting op arguments that are too large for any image."""

from warpfeed.ops.pillow import MAX_PIXELS


def check_size(name: str, height: float, width: float) -> None:
    """Raise ValueError if the argument `name` asks for more than MAX_PIXELS. Pass Python numbers."""
    if height * width > MAX_PIXELS:
        raise ValueError(
            f"{name} is too large: it implies {height:,} x {width:,} pixels, and the limit is {MAX_PIXELS:,}."
        )


def check_count(name: str, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(f"{name} is {count:,}, and the limit is {limit:,}.")
