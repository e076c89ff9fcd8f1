"""Reads from a program compiled for a GPU where each jaxlp custom call finds its buffers."""

import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)")
_ARRAY = re.compile(r"[a-z]+(\d+)\[([\d,]*)\]")


class Instruction(NamedTuple):
    shape: str
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self):
        return re.findall(r"%([\w.-]+)", self.arguments)


class Place(NamedTuple):
    """Where a buffer lies.

    Attributes:
      array: the name of the value that holds it, or None for a result's own allocation.
      offset: in bytes, or None if a dynamic slice decides it.
    """

    array: str | None
    offset: int | None = 0


class Call(NamedTuple):
    """Its `operands` and `results` are places, and `aliases` gives some results their operand."""

    target: str
    operands: list
    results: list
    aliases: dict

    def shared(self):
        """The pairs of a result and an operand that lie in one array."""
        return {
            (result, operand)
            for result, written in enumerate(self.results)
            for operand, read in enumerate(self.operands)
            if written.array == read.array
        }


def calls(compiled):
    code, fusions = {}, {}
    computations = {}
    for computation, body in _COMPUTATION.findall(compiled.as_text()):
        for name, *parts in (m.groups() for m in map(_INSTRUCTION.match, body.split("\n")) if m):
            code[name] = Instruction(*parts)
            computations[name] = computation
            if called := re.search(r"calls=%([\w.-]+)", code[name].attributes):
                fusions[called[1]] = code[name]
    program = _Program(code, {name: fusions.get(inside) for name, inside in computations.items()})
    return [program.call(name) for name, x in code.items() if 'target="jaxlp_' in x.attributes]


class _Program:
    def __init__(self, code, fusion_around):
        self.code = code
        self.fusion_around = fusion_around

    def call(self, name):
        instruction = self.code[name]
        operands = [self.place_of(operand) for operand in instruction.operands]
        declared = re.findall(r"\{(\d*)\}: \((\d+), \{\}\)", instruction.attributes)
        aliases = {int(result or 0): int(operand) for result, operand in declared}
        results = []
        for index in range(len(_ARRAY.findall(instruction.shape))):
            place = self.destination_of(name, index)
            # XLA keeps an alias only if neither end is a slice.
            if place.array is None and index in aliases:
                operand = instruction.operands[aliases[index]]
                place = place if self.is_slice(operand) else operands[aliases[index]]
            results.append(place)
        target = re.search(r'target="jaxlp_(\w+)"', instruction.attributes)[1]
        return Call(target, operands, results, aliases)

    def is_slice(self, name):
        instruction = self.code[name]
        if instruction.opcode == "bitcast":
            return self.is_slice(instruction.operands[0])
        return instruction.opcode in ("slice", "dynamic-slice")

    def place_of(self, name):
        instruction, fusion = self.code[name], self.fusion_around[name]
        if instruction.opcode == "parameter" and fusion:
            return self.place_of(fusion.operands[int(instruction.arguments)])
        if instruction.opcode not in ("bitcast", "slice", "dynamic-slice"):
            return Place(name)
        array, offset = self.place_of(instruction.operands[0])
        if instruction.opcode == "dynamic-slice" or offset is None:
            return Place(array, None)
        if instruction.opcode == "slice":
            offset += self.offset_of(instruction)
        return Place(array, offset)

    def offset_of(self, cut):
        shape = self.code[cut.operands[0]].shape
        bits, sizes = _ARRAY.match(shape).groups()
        sizes = [int(size) for size in sizes.split(",")]
        minor_first = [int(axis) for axis in re.search(r"\{([\d,]+)", shape)[1].split(",")]
        starts = [int(start) for start in re.findall(r"\[(\d+):\d+\]", cut.attributes)]
        elements = sum(
            starts[axis] * math.prod(sizes[minor] for minor in minor_first[:position])
            for position, axis in enumerate(minor_first)
        )
        return elements * int(bits) // 8

    def destination_of(self, call, index):
        """The array whose slice a result updates, inside the call's fusion."""
        for name, instruction in self.code.items():
            is_update = instruction.opcode == "dynamic-update-slice" and self.fusion_around[name]
            if is_update and self.origin_of(instruction.operands[1]) == (call, index):
                return Place(self.place_of(instruction.operands[0]).array, None)
        return Place(None)

    def origin_of(self, name):
        instruction = self.code[name]
        if instruction.opcode == "bitcast":
            return self.origin_of(instruction.operands[0])
        if instruction.opcode == "get-tuple-element":
            return instruction.operands[0], int(
                re.search(r"index=(\d+)", instruction.attributes)[1]
            )
        return name, 0
