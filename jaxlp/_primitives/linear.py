"""The statistics of `hidden @ head + bias`, and their derivatives of every order, chunk by chunk.

Each operation is a whole loop, so differentiation sees no logits that it could keep, and sharding
reduces gradients once, after the loop. All take `(hidden, head, bias, labels, class_weights, ...)`.
Under `vmap`, the head, the bias and the class weights gain the first few axes of the tokens.

With S(x) the sums at the point x = (hidden, head, bias), `derivative` has two forms:

    T(x; v1..vk)    = the k-th derivative of S along the directions v1..vk
    G(x; c, v1..vk) = the gradient in x of <c, T(x; v1..vk)>

Moving x adds a direction, and transposing exchanges c or a direction for the result, so the two are
closed under differentiation. A direction holds only those parts of x that move.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxlp import _loss
from jaxlp._dense.cross_entropy import SKIP_ROW, Statistics, Sums
from jaxlp._primitives import cross_entropy, linear_loop
from jaxlp._primitives.linear_chunk import BIAS, HEAD, HIDDEN, Parts, Projection
from jaxlp._primitives.operation import Batch, Operation, is_zero, zero_like
from jaxlp._primitives.signature import Names, Result, Shard, Signature, token_names

# Beside HIDDEN, HEAD and BIAS, an array is a value for each token, or the class weights.
TOKENS, WEIGHTS = 3, 4
_PROBLEM = (HIDDEN, HEAD, BIAS, TOKENS, WEIGHTS)


@dataclasses.dataclass(frozen=True)
class Form:
    """Which of the operations this is, and so what its arrays are.

    Attributes:
      wanted: the parts whose gradients end the results. These are f32.
      statistics: the results start with the statistics. `loss` then says what to differentiate.
      directions: otherwise the rows' maxima follow the problem, then for G the cotangents, then
        these parts of each direction.
    """

    projection: Projection
    wanted: tuple[int, ...] = ()
    statistics: bool = False
    loss: Any = None
    directions: tuple[tuple[int, ...], ...] = ()

    @property
    def operand_roles(self) -> tuple[int, ...]:
        per_token = bool(self.wanted) if self.statistics else 4 if self.wanted else 1
        return (*_PROBLEM, *per_token * [TOKENS], *itertools.chain(*self.directions))

    @property
    def per_token_dtypes(self) -> Sequence[Any]:
        return (
            cross_entropy.STATISTICS_DTYPES
            if self.statistics
            else ()
            if self.wanted
            else 3 * [np.float32]
        )

    def group(self, values: Sequence[Any]) -> list[dict[int, Any]]:
        """The directions, from the end of a list like the operands."""
        rest: Iterator[Any] = iter(values[len(values) - sum(map(len, self.directions)) :])
        return [{part: next(rest) for part in parts} for parts in self.directions]


def statistics(
    problem: Sequence[Array], projection: Projection, options: _loss.LossOptions
) -> Statistics:
    return cross_entropy.as_statistics(
        _linear(*problem, form=Form(projection, statistics=True, loss=options))
    )


def statistics_and_gradients(
    problem: Sequence[Array],
    weights: Array,
    projection: Projection,
    options: _loss.LossOptions,
    wanted: Sequence[int],
) -> tuple[Statistics, Parts]:
    """The gradients are those of the sum of the tokens' losses."""
    results = _linear(
        *problem, weights, form=Form(projection, tuple(wanted), statistics=True, loss=options)
    )
    return cross_entropy.as_statistics(results), dict(zip(wanted, results[5:], strict=True))


def derivative(
    constants: Sequence[Array],
    projection: Projection,
    directions: Sequence[Parts],
    cotangents: Sequence[Array] = (),
    wanted: Sequence[int] = (),
) -> list[Array]:
    """T, or G if there are cotangents. `constants` is the problem, then the rows' maxima."""
    form = Form(projection, tuple(wanted), directions=tuple(tuple(parts) for parts in directions))
    return _linear(
        *constants, *cotangents, *(x for parts in directions for x in parts.values()), form=form
    )


def _names(role: int, array: Any, hidden: Any, head: Any, layout: str) -> Names:
    tokens = token_names(hidden.ndim - 1)
    stack = tokens[: head.ndim - 2]
    return {
        HIDDEN: (*tokens, "depth"),
        HEAD: (*stack, "classes", "depth") if layout == "vd" else (*stack, "depth", "classes"),
        BIAS: (*stack, None if array.shape[-1:] == (0,) else "classes"),
        TOKENS: tokens,
        WEIGHTS: (*stack, None),
    }[role]


def _signature(*types: ShapedArray, form: Form) -> Signature:
    pairs = zip(form.operand_roles, types, strict=True)
    names = [
        _names(role, x, types[HIDDEN], types[HEAD], form.projection.layout) for role, x in pairs
    ]
    results = [Result(types[TOKENS].shape, dtype, names[TOKENS]) for dtype in form.per_token_dtypes]
    results += [Result(types[part].shape, np.float32, names[part]) for part in form.wanted]
    # Splitting the depth would send logits between devices. Splitting the classes does not.
    return Signature(names, results, moves={"depth": "classes"})


def _run(shard: Shard, *operands: Array, form: Form) -> list[Array]:
    hidden, head, bias, labels, class_weights, *others = operands
    tokens, stack_ndim = token_names(labels.ndim), head.ndim - 2
    rows = cross_entropy.split_further(
        form.projection.rows, shard.axes("classes"), shard.sizes["classes"]
    )
    projection = dataclasses.replace(form.projection, rows=rows)
    operands = hidden, head, bias, shard.unpad(labels, tokens, SKIP_ROW), class_weights, *others
    results = _over_stack(
        functools.partial(_run_one, shard, dataclasses.replace(form, projection=projection)),
        stack_ndim,
        operands,
    )

    per_token, gradients = (
        results[: len(form.per_token_dtypes)],
        results[len(form.per_token_dtypes) :],
    )
    if form.statistics:
        share = cross_entropy.share_of(shard.length("classes"), rows)
        own = cross_entropy.as_statistics(per_token)
        per_token = jax.tree.leaves(
            share.merge(own, class_weights, shard.axes("classes"), rows.smoothing)
        )
    else:
        per_token = [shard.sum(x, ["classes"]) for x in per_token]

    def reduce(part: int, gradient: Array) -> Array:
        if part == HIDDEN or not shard.axes(*tokens[stack_ndim:]):
            return shard.sum(gradient, ["classes"] if part == HIDDEN else [])
        # The loss scale is not known yet, so fp16 might not hold the values.
        dtype = jnp.bfloat16 if operands[part].dtype == jnp.bfloat16 else jnp.float32
        return shard.sum(gradient.astype(dtype), tokens[stack_ndim:]).astype(jnp.float32)

    return [*per_token, *map(reduce, form.wanted, gradients)]


def _over_stack(
    run: Callable[..., list[Array]], stack_ndim: int, operands: Sequence[Array]
) -> list[Array]:
    if stack_ndim == 0:
        return run(*operands)
    return jax.lax.map(lambda example: _over_stack(run, stack_ndim - 1, example), operands)


def _run_one(shard: Shard, form: Form, *operands: Array) -> list[Array]:
    tokens = operands[TOKENS].shape
    flat = [
        x.reshape(math.prod(tokens), *x.shape[len(tokens) :]) if role in (HIDDEN, TOKENS) else x
        for role, x in zip(form.operand_roles, operands, strict=True)
    ]
    loop, rest = linear_loop.Loop(shard, form.projection, *flat[:5]), flat[5:]
    per_token: Any = ()
    gradients: Parts = {}
    if form.statistics and form.wanted:
        per_token, gradients = loop.statistics_and_gradients(rest[0], form.loss, form.wanted)
    elif form.statistics:
        per_token = loop.statistics(form.loss.return_aux)
    elif not form.wanted:
        per_token = loop.derivative(rest[0], form.group(flat), None, ())
    elif form.directions:
        gradients = loop.derivative(rest[0], form.group(flat), Sums(*rest[1:4]), form.wanted)
    else:
        gradients = loop.gradients(rest[0], Sums(*rest[1:4]), form.wanted)
    shaped = [gradients[part].reshape(operands[part].shape) for part in form.wanted]
    return [x.reshape(tokens) for x in jax.tree.leaves(per_token)] + shaped


_linear = Operation("linear", _signature, _run)


def _moving(tangents: dict[int, Any]) -> Parts:
    return {part: x for part, x in tangents.items() if not is_zero(x) and x.shape[-1:] != (0,)}


@_linear.def_jvp
def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, form: Form) -> Any:
    results, d_point = _linear(*primals, form=form), _moving(dict(enumerate(tangents[:3])))
    if form.statistics and form.wanted:
        return results, _jvp_of_two_passes(primals, tangents, form)
    if form.statistics:
        d_sums = (
            derivative([*primals, results[0]], form.projection, [d_point])
            if d_point
            else map(zero_like, results[1:4])
        )
        return results, [zero_like(results[0]), *d_sums, zero_like(results[4])]

    term = functools.partial(derivative, primals[:6], form.projection, wanted=form.wanted)
    directions, cotangents = form.group(primals), primals[6:9] if form.wanted else ()
    terms = [term([*directions, d_point], cotangents)] if d_point else []
    if form.wanted and not all(map(is_zero, tangents[6:9])):
        terms.append(term(directions, [ad.instantiate_zeros(t) for t in tangents[6:9]]))
    for i, d_direction in enumerate(map(_moving, form.group(tangents))):
        if d_direction:
            terms.append(term([*directions[:i], d_direction, *directions[i + 1 :]], cotangents))
    return results, [sum(xs[1:], xs[0]) for xs in zip(*terms, strict=True)] or [
        *map(zero_like, results)
    ]


def _jvp_of_two_passes(primals: Sequence[Array], tangents: Sequence[Any], form: Form) -> list[Any]:
    """The statistics and gradients that one loop finds are also those of two, which have rules."""

    def two_passes(moved: dict[int, Array]) -> Any:
        *problem, weights = (moved.get(i, x) for i, x in enumerate(primals))
        own = statistics(problem, form.projection, form.loss)
        share = cross_entropy.share_of(
            problem[HEAD].shape[form.projection.class_axis(HEAD)], form.projection.rows
        )

        def cotangents_of(own: Statistics, *targets: Array) -> Any:
            return linear_loop.loss_cotangents(own, _loss.Targets(*targets), share, form.loss)

        for _ in range(problem[HEAD].ndim - 2):
            cotangents_of = jax.vmap(cotangents_of)
        row_max, cotangents = cotangents_of(own, problem[TOKENS], weights, problem[WEIGHTS])
        return [
            *own.sums,
            *derivative([*problem, row_max], form.projection, [], cotangents, form.wanted),
        ], own

    moving = {i: t for i, t in enumerate(tangents) if not is_zero(t) and i not in (TOKENS, WEIGHTS)}
    _, found, own = jax.jvp(two_passes, ({i: primals[i] for i in moving},), (moving,), has_aux=True)
    return [zero_like(own.max), *found[:3], zero_like(own.argmax), *found[3:]]


@_linear.def_transpose
def _transpose(cotangents: Sequence[Any], *operands: Any, form: Form) -> Any:
    if all(map(is_zero, cotangents)):
        return {}
    term = functools.partial(derivative, operands[:6], form.projection)
    directions, places = form.group(operands), form.group(range(len(operands)))
    if form.wanted:
        pairs = zip(form.wanted, cotangents, strict=True)
        directions.append({part: x for part, x in pairs if not is_zero(x)})
        if any(map(ad.is_undefined_primal, operands[6:9])):
            return dict(enumerate(term(directions), start=6))
    weights = operands[6:9] if form.wanted else [ad.instantiate_zeros(c) for c in cotangents]
    index = next(
        i for i, parts in enumerate(directions) if any(map(ad.is_undefined_primal, parts.values()))
    )
    wanted = [part for part, x in directions.pop(index).items() if ad.is_undefined_primal(x)]
    return {
        places[index][part]: x
        for part, x in zip(wanted, term(directions, weights, wanted), strict=True)
    }


@_linear.def_batching
def _batch(batch: Batch, *, form: Form) -> Any:
    """With one head for all examples and no gradient for it, they are just more tokens."""
    shared = [i for i, role in enumerate(form.operand_roles) if role not in (HIDDEN, TOKENS)]
    if any(map(batch.is_mapped, shared)) or set(form.wanted) - {HIDDEN}:
        return _linear(*batch.along(0), form=form), 0
    axis = batch.ndim(HEAD) - 2
    return _linear(*batch.along(axis, shared), form=form), axis
