"""An Adam step on f32 master weights, with dynamic loss scaling, and how to run and time it."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from tqdm import tqdm

from examples.transformer import Params

Loss = Callable[[Params, Any], Array]


class State(NamedTuple):
    params: Params
    moments: Any
    loss_scale: Array


def start(params: Params) -> State:
    """Copies `params`, since each step donates its state."""
    return State(jax.tree.map(jnp.copy, params), optax.adam(0).init(params), jnp.float32(2**16))


def make_step(loss: Loss, rate: float) -> Any:
    """A step that overflows is skipped and halves the loss scale. Others raise it slowly."""

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: State, batch: Any) -> tuple[State, Array]:
        scale = 2 ** jnp.floor(jnp.log2(state.loss_scale))
        value, pull = jax.vjp(lambda params: loss(params, batch), state.params)
        gradient = jax.tree.map(lambda x: x / scale, *pull(scale))
        updates, moments = optax.adam(rate).update(gradient, state.moments)
        stepped = State(
            optax.apply_updates(state.params, updates), moments, state.loss_scale * 2 ** (1 / 2000)
        )
        finite = jnp.isfinite(optax.tree.norm(gradient))
        return optax.tree.where(finite, stepped, state._replace(loss_scale=scale / 2)), value

    return step


def run(
    step: Any, params: Params, batches: Iterator[Any], steps: int, quiet: bool = False
) -> tuple[Params, list[float]]:
    state, losses = start(params), []
    for _ in (bar := tqdm(range(steps), unit="step", disable=quiet)):
        state, loss = step(state, next(batches))
        losses.append(float(loss))
        bar.set_postfix_str(f"loss {statistics.fmean(losses[-20:]):.3f}", refresh=False)
    return state.params, losses


def cost(step: Any, params: Params, batch: Any, repeats: int = 9) -> str:
    """The step's median time, and its peak memory as the compiler plans it."""
    state = start(params)
    compiled = step.lower(state, batch).compile()

    def advance() -> Any:
        nonlocal state
        state, _ = compiled(state, batch)
        return state

    return cost_of_call(compiled, advance, repeats)


def cost_of_call(compiled: Any, call: Callable[[], Any], repeats: int, unit: str = "step") -> str:
    """The median time of `call`, and the peak memory that the compiler plans for `compiled`."""
    seconds = []
    for _ in range(repeats):
        begin = time.perf_counter()
        jax.block_until_ready(call())
        seconds.append(time.perf_counter() - begin)
    memory = compiled.memory_analysis()
    peak = (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**20
    return f"{statistics.median(seconds) * 1e3:7.1f} ms a {unit}, {peak:6.0f} MiB at the peak"


def positive(text: str) -> int:
    """An argparse type."""
    if int(text) < 1:
        raise ValueError
    return int(text)
