"""Reads what compiled programs send between devices."""

import math
import re
from typing import NamedTuple

_COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(-start)?"
    r"\((.*?)\)"
)
_ARRAY = re.compile(r"([a-z]+\d*)\[([\d,]*)\]")


class Transfer(NamedTuple):
    kind: str
    size: int  # Elements of the result on one device.
    in_loop: bool
    sent: int  # Elements that one device sends around a long ring.


def _size(dims):
    return math.prod(int(dim) for dim in dims.split(",") if dim)


def transfers(compiled):
    """One for each array of each collective."""
    text = compiled.as_text()
    found = []
    for line in text.splitlines():
        if collective := _COLLECTIVE.search(line):
            results, kind, is_asynchronous, operands = collective.groups()
            arrays = _ARRAY.findall(results)
            # An asynchronous one lists its operands first.
            for i, (_, dims) in enumerate(arrays[len(arrays) // 2 if is_asynchronous else 0 :]):
                sent = _size(dims) * (2 if kind == "all-reduce" else 1)
                if kind == "reduce-scatter":
                    name = re.findall(r"%[\w.-]+", operands)[i]
                    sent = _size(re.search(rf"{re.escape(name)} = {_ARRAY.pattern}", text)[2])
                found.append(Transfer(kind, _size(dims), "while/body" in line, sent))
    return found
