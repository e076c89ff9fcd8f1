"""A user's function of each token's logits."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.arguments import Data, compiled, flag
from jaxlp._core.loop.body import TOKENS
from jaxlp._core.records import along, record, static
from jaxlp._core.types import is_float, is_key
from jaxlp._loss.arguments import check_map_logits
from jaxlp._loss.dense import Dense
from jaxlp._loss.function import PerToken, RowFunction, Sides, where_kept
from jaxlp._loss.logits import Logits
from jaxlp._loss.over_tokens import over_tokens
from jaxlp._loss.tokens import Tokens
from jaxlp._loss.users_function import Arguments, UsersFunction


def map_logits(
    function: Callable[..., Any],
    *args: Logits | Data,
    reduction: str = "none",
    weights: Data | None = None,
    mask: Data | None = None,
    has_aux: bool = False,
    vocab_axis_name: Hashable | None = None,
) -> Any:
    """Applies a function of one token to every token, without holding all the logits.

    For one axis of tokens and no options, it has the meaning of::

        jax.vmap(function)(logits.dense(), ...)

    but it makes the logits a chunk of tokens at a time, also on the way back. A summed or averaged
    loss and its gradients take three matrix products, however many terms it has. Each constant
    head takes one more, and so does `reduction="none"`.

    Args:
      function: Any JAX code, which may call jaxlp. What it closes over is differentiable, and that
        gradient is summed in f32. It returns a pytree of arrays. With `weights`, `has_aux` or a
        reduction, it returns the token's loss as a float scalar.
      *args: At least one is a `Logits`, which arrives as the token's `[K]` row of `z`, in f32 and
        without its padding. Any other is an array whose leading axes are the tokens.
      reduction: `"none"` for each token's results, `"sum"` or `"mean"`. The mean divides by the sum
        of `abs(weights)` over the tokens that are not ignored, and is 0 if that sum is.
      weights: Differentiable factors that broadcast to the tokens. Bool weights act as a mask.
      mask: An array of any dtype that broadcasts to the tokens. Where it is 0, a token is ignored.
      has_aux: Whether `function` returns a pair: the loss, and a pytree that is not reduced.
      vocab_axis_name: Inside `shard_map`, the mesh axis that splits the columns of each `Logits`.
        The function still sees whole rows.

    Returns:
      The function's results, with the tokens' axes in front. A loss is weighted and reduced in f32,
      or in f64 for f64 logits. With `has_aux`, the pair `(loss, aux)`.

    Edge cases:
      - An ignored token has results and derivatives of exactly 0, whatever it holds.
      - A token whose weight is 0 is ignored too, if its loss is not finite. Its hidden state
        still has to be.

    Example:
      >>> def squared_miss(z, label):
      ...     return (1 - jax.nn.softmax(z)[label]) ** 2
      >>> logits = jaxlp.Logits(jnp.ones((2, 1)), jnp.zeros((4, 1)))
      >>> print(jaxlp.map_logits(squared_miss, logits, jnp.array([0, 3]), reduction="sum"))
      1.125
    """
    tokens, arrays = check_map_logits(args, reduction, weights, mask, vocab_axis_name)
    traced, closed_over = UsersFunction.of(function, tokens, arrays, flag("has_aux", has_aux))
    return _mapped(tokens, arrays, closed_over, traced)


@compiled("function")
def _mapped(
    tokens: Tokens, arrays: Arguments, closed_over: tuple[Array, ...], function: UsersFunction
) -> Any:
    arrays, closed_over = jax.tree.map(_as_numbers, (arrays, closed_over))
    if function.needs_its_cotangent:
        tokens = dataclasses.replace(tokens, finds_gradient_early=False)
    weightless = None if tokens.factors is None else tokens.weights("sum") == 0
    given = _Given(tokens.kept, weightless, arrays, closed_over, function)
    row_function = RowFunction(_each_token, floats_held=function.floats_held, is_users=True)
    loss, aux, _ = over_tokens(row_function, tokens, given)
    return function.returned(loss, aux)


def _as_numbers(array: Array) -> Array:
    holds_keys = is_key(array.dtype)
    return jax.random.key_data(array) if holds_keys else array


@record
class _Given:
    kept: Array = along(TOKENS)
    weightless: Array | None = along(TOKENS)
    arrays: Arguments = along(TOKENS, ...)
    closed_over: tuple[Array, ...] = along(...)
    function: UsersFunction = static()

    def only(self, kept: Array) -> "_Given":
        return dataclasses.replace(self, kept=kept)


def _each_token(sides: Sides, given: _Given) -> PerToken:
    if given.weightless is None:
        return _of_kept_tokens(sides, given)
    # Only a first look can tell which tokens must not reach the derivatives.
    first_look = _of_kept_tokens(*jax.lax.stop_gradient((sides, given))).loss
    dropped = given.weightless & ~jnp.isfinite(first_look)
    found = _of_kept_tokens(sides, given.only(given.kept & ~dropped))
    # The reduction knows a dropped token by a weight of 0 on an infinite loss.
    return PerToken(jnp.where(dropped, jnp.inf, found.loss), found.aux)


def _whole_rows(side: Dense) -> Array:
    own = side.shaped()[:, : side.classes.length]
    return side.classes.gathered(own, -1)[:, : side.classes.total]


def _of_kept_tokens(sides: Sides, given: _Given) -> PerToken:
    """Nothing reaches the derivatives from the other tokens, whose results are to be masked.

    A select keeps their NaNs from their own inputs. What the function closes over would get them
    in a sum, so then they borrow the inputs of a kept token.
    """
    function, any_kept = given.function, given.kept.any()
    shares_floats = any(is_float(array.dtype) for array in given.closed_over)
    lender = jnp.argmax(given.kept)

    def own_or_borrowed(array: Array) -> Array:
        filler = array[lender][None] if shares_floats or function.needs_real_inputs else array
        return where_kept(given.kept, array, jax.lax.stop_gradient(filler))

    def constant_if_none_is_kept(array: Array) -> Array:
        return jnp.where(any_kept, array, jax.lax.stop_gradient(array))

    def run() -> PerToken:
        logits, arrays = jax.tree.map(own_or_borrowed, (sides, given.arrays))
        closed_over = jax.tree.map(constant_if_none_is_kept, given.closed_over)
        return function.for_each(tuple(map(_whole_rows, logits)), arrays, closed_over)

    if not function.needs_real_inputs:
        return run()
    return jax.lax.cond(any_kept, run, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(run)))
