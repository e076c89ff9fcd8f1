"""SGD, Adagrad and Adam, as cases of one rule. cc/rows/step/optimizer.h is its form in C++."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxlp._core import arguments
from jaxlp._core.jax_internals.tracing import is_traced
from jaxlp._core.records import record
from jaxlp._core.types import F32

Rate: TypeAlias = float | Array
Schedule: TypeAlias = Callable[[Array], ArrayLike]


@record
class Trained:
    """Rows of a group's matrix, and their moments. The fields are named as in a stored state."""

    tables: Array
    first_moments: Array | None = None
    second_moments: Array | None = None


class Moment(NamedTuple):
    """At each step it becomes `decay * moment + gain * term`."""

    decay: float
    gain: float

    def stepped(self, moment: Array, term: Array) -> Array:
        return self.decay * moment.astype(term.dtype) + self.gain * term

    def correction(self, steps: Array) -> Array | float:
        """Undoes the bias of an average that started from 0."""
        if self.decay == 0 or self.decay == 1:
            return 1.0
        return -1 / jnp.expm1(steps * math.log(self.decay))


class Moments(NamedTuple):
    """Which moments an optimizer keeps. Two that agree in this are of the same kind."""

    first: bool = False
    second: bool = False
    row_wise: bool = False


@record
class Rates:
    """The numbers of one step that may be traced."""

    learning_rate: Array
    weight_decay: Array


@dataclass(frozen=True)
class Rule:
    """How a row moves, given its gradient `g` and the step's factors.

    Attributes:
      first: the moment of `g`, which then takes its place in the update.
      second: the moment of `g**2`, whose root divides the update.
      row_wise: the second moment is one number a row, from the mean of `g**2`.
    """

    first: Moment | None = None
    second: Moment | None = None
    eps: float = 0.0
    row_wise: bool = False

    @property
    def moments(self) -> Moments:
        return Moments(self.first is not None, self.second is not None, self.row_wise)

    def factors(self, rates: Rates, step_count: Array) -> Array:
        """The learning rate, each moment's correction and the decay, after `step_count` steps."""
        steps = step_count.astype(F32) + 1
        moments = self.first, self.second
        corrections = [moment.correction(steps) if moment else 1.0 for moment in moments]
        return jnp.stack([rates.learning_rate, *corrections, rates.weight_decay], dtype=F32)

    def stepped(self, old: Trained, gradient: Array, factors: Array) -> Trained:
        """Some rows of the tables and their moments after a step, before they are rounded."""
        rate, first_correction, second_correction, weight_decay = factors.astype(gradient.dtype)
        update, first, second = gradient, old.first_moments, old.second_moments
        if self.first and first is not None:
            first = self.first.stepped(first, gradient)
            update = first_correction * first
        if self.second and second is not None:
            squares = (gradient**2).mean(-1) if self.row_wise else gradient**2
            second = self.second.stepped(second, squares)
            scale = _inverse_root(second_correction * second, self.eps)
            update *= scale[:, None] if self.row_wise else scale
        weights = old.tables.astype(gradient.dtype)
        return Trained(weights - rate * (update + weight_decay * weights), first, second)


def _inverse_root(squares: Array, eps: float) -> Array:
    """`1 / (sqrt(squares) + eps)`, or 0 where that divides by 0. Its derivative stays finite."""
    zero = squares == 0
    inverse = 1 / (jnp.sqrt(jnp.where(zero, 1, squares)) + eps)
    return jnp.where(zero, 1 / eps if eps else 0, inverse)


@dataclass(frozen=True, eq=False)
class _Scheduled:
    """A schedule that equals only itself, since its callable may give other rates later."""

    schedule: Schedule


@dataclass(frozen=True, eq=False)
class _Traced:
    """Equal to another only if it holds the very same tracer."""

    value: Array

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Traced) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


@dataclass(frozen=True)
class Optimizer:
    """What `sgd`, `adagrad` and `adam` return. It is hashable, and its members are private."""

    learning_rate: float | _Traced | _Scheduled
    weight_decay: float | _Traced
    rule: Rule
    initial_accumulator: float = 0.0

    def rates(self, step_count: Array) -> Rates:
        """Those of the next step. They are operands, so no compiled code holds a schedule."""
        return Rates(
            _at_step("learning_rate", self.learning_rate, step_count),
            _at_step("weight_decay", self.weight_decay, step_count),
        )


def _at_step(name: str, option: float | _Traced | _Scheduled, step_count: Array) -> Array:
    given: ArrayLike
    if isinstance(option, _Scheduled):
        given = option.schedule(step_count)
    else:
        given = option.value if isinstance(option, _Traced) else option
    if isinstance(given, float) and not is_traced(step_count):
        # `jax.transfer_guard` allows only an explicit transfer.
        sharding = step_count.sharding if step_count.committed else None
        return jax.device_put(np.float32(given), sharding)
    rate = arguments.real_array(name, given)
    if rate.ndim != 0:
        raise ValueError(f"{name} must return a scalar; got shape {rate.shape}")
    return rate.astype(F32)


def check_optimizer(optimizer: object) -> None:
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must come from jaxlp.optim; got {type(optimizer).__name__}")


def sgd(learning_rate: Rate | Schedule, *, weight_decay: Rate = 0.0) -> Optimizer:
    """Returns gradient descent for a `TableSet`.

    Each row `w` that a batch names moves by its gradient `g`::

        w -= learning_rate * (g + weight_decay * w)

    Args:
      learning_rate: A number, or a function of the count of earlier steps, such as an optax
        schedule. Each trace of `update` calls it afresh, and so does each eager call. The number
        may be traced, in a set that is built inside the trace.
      weight_decay: The rate of decay, which may be traced too. Like the rest of the update, it
        moves only the named rows.

    Example:
      >>> optimizer = jaxlp.optim.sgd(lambda step: 0.1 * 0.99**step)
      >>> tables = jaxlp.TableSet({"item": (1000, 16)}, optimizer=optimizer)
    """
    return _optimizer(learning_rate, weight_decay)


def adagrad(
    learning_rate: Rate | Schedule,
    *,
    eps: float = 1e-8,
    row_wise: bool = False,
    weight_decay: Rate = 0.0,
    initial_accumulator_value: float = 0.0,
) -> Optimizer:
    """Returns Adagrad for a `TableSet`.

    Each row `w` that a batch names moves by its gradient `g` and its f32 moment `s`::

        s += g**2
        w -= learning_rate * (g / (sqrt(s) + eps) + weight_decay * w)

    Args:
      learning_rate: As in `sgd`.
      eps: A number to add to the root. Where it and `s` are both 0, the quotient is 0.
      row_wise: Whether `s` is one number for each row, from the mean of `g**2`.
      weight_decay: As in `sgd`.
      initial_accumulator_value: What `s` starts from. optax's default is 0.1.
    """
    initial = not_negative("initial_accumulator_value", initial_accumulator_value)
    optimizer = _optimizer(learning_rate, weight_decay, eps, row_wise, second=Moment(1.0, 1.0))
    return replace(optimizer, initial_accumulator=initial)


def adam(
    learning_rate: Rate | Schedule,
    *,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    row_wise: bool = False,
    weight_decay: Rate = 0.0,
) -> Optimizer:
    """Returns Adam for a `TableSet`.

    Each row `w` that a batch names moves by its gradient `g` and its f32 moments `m` and `s`, which
    start from 0::

        m = b1 * m + (1 - b1) * g
        s = b2 * s + (1 - b2) * g**2
        u = m / (1 - b1**t) / (sqrt(s / (1 - b2**t)) + eps)
        w -= learning_rate * (u + weight_decay * w)

    The moments of the other rows do not decay. `t` counts all steps from 1, whichever rows they
    named.

    Args:
      learning_rate: As in `sgd`.
      b1: The decay of the first moment, in `[0, 1)`.
      b2: The decay of the second moment, in `[0, 1)`.
      eps: A number to add to the root. Where it and `s` are both 0, `u` is 0.
      row_wise: Whether `s` is one number for each row, from the mean of `g**2`.
      weight_decay: As in `sgd`, so it is decoupled as in AdamW.
    """
    first, second = _average("b1", b1), _average("b2", b2)
    return _optimizer(learning_rate, weight_decay, eps, row_wise, first=first, second=second)


def _optimizer(
    rate: Rate | Schedule, decay: Rate, eps: float = 0, row_wise: bool = False, **moments: Moment
) -> Optimizer:
    rule = Rule(
        eps=not_negative("eps", eps), row_wise=arguments.flag("row_wise", row_wise), **moments
    )
    checked = _Scheduled(rate) if callable(rate) else _traceable("learning_rate", rate)
    return Optimizer(checked, _traceable("weight_decay", decay), rule)


def _traceable(name: str, value: Rate) -> float | _Traced:
    if not is_traced(value):
        return not_negative(name, value)
    array = arguments.real_array(name, value)
    if array.ndim != 0:
        raise ValueError(f"{name} must be a scalar; got shape {array.shape}")
    return _Traced(array)


def not_negative(name: str, value: object) -> float:
    number = arguments.number(name, value)
    if number < 0:
        raise ValueError(f"{name} must not be negative; got {value!r}")
    return number


def _average(name: str, value: object) -> Moment:
    decay = arguments.number(name, value)
    if not 0 <= decay < 1:
        raise ValueError(f"{name} must be in [0, 1); got {value!r}")
    return Moment(decay, gain=1 - decay)
