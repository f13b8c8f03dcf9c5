"""The check of a setting that is a number."""

from ..errors import OptionError


def check_number(name: str, value: object, low: float, high: float, low_is_open: bool = False) -> None:
    is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
    if not (is_number and low <= value <= high) or (low_is_open and value == low):  # type: ignore[operator]
        span = f"above {low}, up to {high}" if low_is_open else f"from {low} to {high}"
        raise OptionError(f"{name}={value!r} must be a number {span}")
