"""Amounts of memory as people give them. Free of torch, like the other options."""

import math
import re

from ..errors import OptionError

AUTO = "auto"
_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}


def to_bytes(amount: object, name: str = "memory") -> int:
    """An amount of memory in bytes, from a number, "30GB" or "29.5 GiB".

    A number below a thousand is refused: its unit was surely forgotten.
    """
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d*)?)\s*([a-z]*)\s*", str(amount).lower(), re.ASCII)
    count = round(float(match[1]) * _UNITS.get(match[2], 0)) if match else 0
    if count < 1000:
        raise OptionError(f"{name}={amount!r} is no amount of memory: give one such as '30GB' or '29.5GiB', or bytes")
    return count


def spelt(count: float) -> str:
    """A number of bytes as text of three digits, which `to_bytes` reads.

    It rounds up, so that what is said to be enough is.
    """
    power = min(3, max(1, int(math.log10(max(count, 1))) // 3))
    step = 10 ** max(0, int(math.log10(max(count, 1))) - 2)
    return f"{math.ceil(count / step) * step / 1000**power:g}{'kMG'[power - 1]}B"
