"""Records: the typed operands and results of operations.

A record is a frozen dataclass and a pytree. Its tangent is a record of the same class, with None in
the place of each array that does not move. Types, axes and dtypes travel in that class too.

The core handles any record by the names of its arrays, such as `scales/stretch`. A dict of arrays
by name is a record as well, and leaves out what it lacks.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import EllipsisType
from typing import Any, Generic, TypeVar, dataclass_transform

import jax
from jax.custom_derivatives import SymbolicZero

from jaxlp._core.types import is_float

Record = TypeVar("Record")
Other = TypeVar("Other")
Declared = tuple[str | EllipsisType, ...]
_Value = TypeVar("_Value")

# The base of whatever describes an array, and takes its place in a record.
Placeholder: Any = object


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """A field that is part of the program."""
    return dataclasses.field(default=default, metadata={"static": True})


def along(*axes: str | EllipsisType, default: Any = dataclasses.MISSING) -> Any:
    """A field whose arrays have these axes."""
    return dataclasses.field(default=default, metadata={"axes": axes})


@dataclass_transform(frozen_default=True, field_specifiers=(static, along))
def record(cls: type[Record]) -> type[Record]:
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


class Constant:
    """The base of a record that is never differentiated. Its tangent is None, as one array's is."""


@record
class Paired(Generic[Record]):
    primal: Record
    tangent: Record


def named(arrays: object) -> dict[str, Any]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(arrays)}


def rebuilt(like: Record, values: Mapping[str, object]) -> Record:
    """A record with the structure of `like`, and None wherever `values` lacks a name."""
    filled = jax.tree.map_with_path(lambda path, _: values.get(_name(path)), like)
    return jax.tree.map(
        _without_gaps, filled, is_leaf=lambda node: isinstance(node, dict | Constant)
    )


def names_of(arrays: Record) -> Record:
    """With each array's name in its place."""
    return jax.tree.map_with_path(lambda path, _: _name(path), arrays)


def declared_axes(arrays: object) -> dict[str, Declared]:
    """What the innermost field that has `along` says of each array."""
    return dict(zip(named(arrays), _declared(arrays, ()), strict=True))


def is_empty(arrays: object) -> bool:
    return not jax.tree.leaves(arrays)


def emptied(arrays: Record) -> Record:
    return rebuilt(arrays, {})


def only(arrays: Record, like: object) -> Record:
    """Those that `like` has too."""
    return rebuilt(arrays, pick(named(arrays), named(like)))


def without(arrays: Record, like: object) -> Record:
    return rebuilt(arrays, omit(named(arrays), named(like)))


def without_constants(arrays: Record) -> Record:
    return jax.tree.map(lambda x: None if _is_constant(x) else x, arrays, is_leaf=_is_constant)


def floats_of(arrays: Record) -> Record:
    """Those that can have a derivative."""
    others = named(without_constants(arrays))
    return rebuilt(arrays, {name: x for name, x in others.items() if is_float(x.dtype)})


def nonzero(tangents: Record) -> Record:
    """From those that a `custom_jvp` with symbolic zeros is given."""
    moving = {n: d for n, d in named(tangents).items() if not isinstance(d, SymbolicZero)}
    return floats_of(rebuilt(tangents, moving))


def overlaid(arrays: Record, newer: Record) -> Record:
    """With the arrays of `newer`, where it has any."""
    if arrays is None or newer is None:
        return arrays if newer is None else newer
    if isinstance(arrays, dict) and isinstance(newer, dict):
        return arrays | newer  # type: ignore[return-value]
    children, structure = _children(arrays)
    if structure.node_data() is None:
        return newer
    return structure.unflatten(map(overlaid, children, _children(newer)[0]))


def added(arrays: Record, totals: object) -> Record:
    """Each plus its total, if it has one."""
    earlier = named(totals)
    sums = {name: earlier[name] + x for name, x in named(arrays).items() if name in earlier}
    return overlaid(arrays, rebuilt(arrays, sums))


def jvp_of(function: Callable[[Record], Other], x: Record, dx: Record) -> tuple[Other, Other]:
    """`jax.jvp`, with tangents for some of the arrays. Only float results get one."""
    if is_empty(dx):
        y = function(x)
        return y, emptied(y)
    dx = rebuilt(x, named(dx))
    # A tangent may be wider than its array, where 16 bits could not hold it.
    moving = jax.tree.map(
        lambda a, d: a if a.dtype == d.dtype else a.astype(d.dtype), only(x, dx), dx
    )
    y, dy = jax.jvp(lambda moved: function(overlaid(x, moved)), (moving,), (dx,))
    return y, only(dy, floats_of(y))


def pick(values: Mapping[str, _Value], names: Iterable[str]) -> dict[str, _Value]:
    """The values with these names, as far as there are any."""
    return {name: values[name] for name in names if name in values}


def omit(values: Mapping[str, _Value], names: Iterable[str]) -> dict[str, _Value]:
    unwanted = set(names)
    return {name: value for name, value in values.items() if name not in unwanted}


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _without_gaps(node: object) -> object:
    if isinstance(node, dict):
        return {name: x for name, x in node.items() if x is not None}
    return None if _is_constant(node) and is_empty(node) else node


def _is_constant(node: object) -> bool:
    return isinstance(node, Constant)


def _children(node: object) -> tuple[list[Any], Any]:
    """One level of a pytree, in which None counts as a child."""
    return jax.tree.flatten(node, is_leaf=lambda child: child is not node)


def _declared(node: Any, axes: Declared) -> Iterator[Declared]:
    if jax.tree_util.all_leaves([node]):
        yield axes
    elif dataclasses.is_dataclass(node):
        for field in dataclasses.fields(node):
            if not field.metadata.get("static"):
                yield from _declared(getattr(node, field.name), field.metadata.get("axes", axes))
    else:
        for child in _children(node)[0]:
            yield from _declared(child, axes)
