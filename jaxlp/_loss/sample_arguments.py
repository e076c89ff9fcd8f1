"""Checks the key and the options of `sample`, for the kernels and the reference alike."""

import functools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core import arguments
from jaxlp._core.arguments import Data
from jaxlp._core.records import record, static
from jaxlp._core.sharding.specs import resharded, spec_of, varying_axes
from jaxlp._core.types import F32, Shape, Size, is_key, is_symbolic
from jaxlp._loss.arguments import broadcasting, per_token, tokens_of
from jaxlp._loss.head.head import AnyLogits
from jaxlp._loss.logits import Logits, checked, unsampled
from jaxlp._loss.tokens import Tokens

_THREEFRY = "threefry2x32"


@record
class Options:
    """Those that have their defaults are None."""

    key: Array
    temperature: Array | None
    top_k: Array | None
    top_p: Array | None
    min_p: Array | None
    max_kept: Size | None = static()

    def for_each_token(self, tokens: Tokens) -> tuple[Tokens, "Options", Array]:
        """The tokens with their temperature, the filters in their shape, and which are greedy.

        An option that is out of range makes its token's temperature NaN.
        """
        each = functools.partial(_like_the_tokens, tokens)
        floats = self.temperature, self.top_p, self.min_p
        temperature, top_p, min_p = jax.tree.map(lambda x: each(tokens.agreed(x)), floats)
        conditions = [(share >= 0) & (share <= 1) for share in (top_p, min_p) if share is not None]
        top_k = None
        if self.top_k is not None:
            top_k = each(tokens.logits.classes.agreed(jnp.maximum(self.top_k, 0), -1))
            conditions.append(top_k >= 0)
        if top_p is not None:  # 0.3 must not ask for more because it was rounded up.
            top_p = jnp.where(top_p < 1, jnp.nextafter(top_p, 0), top_p)
        options = Options(self.key, None, top_k, top_p, min_p, self.max_kept)

        if temperature is None and not conditions:
            return tokens, options, jnp.zeros_like(tokens.kept)
        if temperature is None:
            temperature = jnp.ones_like(tokens.kept, tokens.logits.wide)
        is_greedy = temperature == 0
        temperature = jnp.where(is_greedy, 1, temperature)
        for holds in conditions:
            temperature = jnp.where(holds, temperature, jnp.nan)
        return tokens.passing(temperature=temperature), options, is_greedy

    def points(self, tokens: Tokens) -> Array:
        """`[..., 2]` floats whose sum is uniform in `[0, 1)`, with more digits than one f32 has."""
        shape = tokens.logits.tokens
        draw: Any = functools.partial(_uniform, shape=(*shape[self.key.ndim :], 2))
        for _ in self.key.shape:
            draw = jax.vmap(draw)
        found = draw(self.key)
        steps = jax.lax.broadcast_to_rank(jnp.array([1, jnp.finfo(F32).eps], F32), found.ndim)
        points = (found * steps).astype(tokens.logits.wide)
        return resharded(points, (*spec_of(tokens.kept), None))


def _uniform(key: Array, shape: Shape) -> Array:
    """Under `vmap`, an `rbg` key would take all its bits from the first example's key."""
    if jax.random.key_impl(key) != _THREEFRY:
        words = jnp.unstack(jax.random.key_data(key))
        key = functools.reduce(jax.random.fold_in, words, jax.random.key(0, impl=_THREEFRY))
    return jax.random.uniform(key, shape, F32)


def _like_the_tokens(tokens: Tokens, option: Array) -> Array:
    whole = jnp.broadcast_to(option, tokens.logits.tokens)
    return resharded(whole, spec_of(tokens.kept)) + jnp.zeros_like(tokens.kept, option.dtype)


def check_sample(
    key: Array,
    logits: Logits | Data,
    temperature: Data,
    top_k: Data | None,
    top_p: Data | None,
    min_p: Data | None,
    max_kept: int | None,
    mask: Data | None,
    vocab_axis_name: Hashable | None,
) -> tuple[Tokens, Options]:
    side = checked(unsampled(logits), vocab_axis_name)

    def real(name: str, value: Data, most: float) -> Array:
        array, known = arguments.traceable(name, value)
        if known is not None and not 0 <= known <= most:
            raise ValueError(f"{name} must be in [0, {most}]; got {value}")
        return broadcasting(name, array, side)

    def integers(name: str, value: Data) -> Array:
        return broadcasting(name, arguments.clipped_indices(name, value), side)

    is_one = arguments.is_literally(temperature, 1)
    options = Options(
        _keys(key, side),
        temperature=None if is_one else real("temperature", temperature, math.inf),
        top_k=None if top_k is None else integers("top_k", top_k),
        top_p=None if top_p is None else real("top_p", top_p, 1),
        min_p=None if min_p is None else real("min_p", min_p, 1),
        max_kept=_bound(max_kept),
    )
    return tokens_of((side,), per_token(side, 1, mask)), options


def _keys(key: Array, side: AnyLogits) -> Array:
    """As typed keys."""
    try:
        is_typed = is_key(key.dtype)
        keys = key if is_typed else jax.random.wrap_key_data(key)
    except (AttributeError, TypeError, ValueError) as error:
        raise TypeError(f"key must be a PRNG key, or an array of them; got {key!r}") from error
    if keys.shape not in ((), side.tokens):
        raise ValueError(
            f"key must be one key, or have the tokens' shape {side.tokens}; got {keys.shape}"
        )
    if differing := [axis for axis in side.classes.axes if axis in varying_axes(keys)]:
        raise ValueError(f"key must be the same along {differing}, which split the classes")
    return keys


def _bound(max_kept: int | None) -> Size | None:
    if max_kept is None or is_symbolic(max_kept):
        return max_kept
    count = arguments.optional_integer("max_kept", max_kept)
    if count is not None and not 1 <= count <= arguments.MAX_COUNT:
        raise ValueError(f"max_kept must be in [1, {arguments.MAX_COUNT}], or None; got {count}")
    return count
