"""Reads what compiled programs send between devices."""

import math
import re
from typing import NamedTuple

_COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(-start)?\("
)
_ARRAY = re.compile(r"([a-z]+\d*)\[([\d,]*)\]")


class Transfer(NamedTuple):
    kind: str
    dtype: str
    size: int  # Elements of the result on one device.
    in_loop: bool


def transfers(compiled):
    """One for each array of each collective."""
    found = []
    for line in compiled.as_text().splitlines():
        if collective := _COLLECTIVE.search(line):
            arrays = _ARRAY.findall(collective[1])
            # An asynchronous one lists its operands first.
            for dtype, dims in arrays[len(arrays) // 2 if collective[3] else 0 :]:
                size = math.prod(int(dim) for dim in dims.split(",") if dim)
                found.append(Transfer(collective[2], dtype, size, "while/body" in line))
    return found
