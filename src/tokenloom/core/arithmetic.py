"""Integer arithmetic that Python has no operator for."""

from typing import Any, TypeVar

T = TypeVar("T", bound=Any)  # An integer, or an array of them.


def ceil_div(dividend: T, divisor: int) -> T:
    return -(-dividend // divisor)
