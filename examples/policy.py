"""A model that generates with a cache, and that replays its draws among the classes it kept."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jaxlp
from examples.transformer import TABLE, Cache, Params, Transformer

TOP_P, MAX_KEPT = 0.95, 64


class Completions(NamedTuple):
    ids: Array  # With their prompts.
    log_probs: Array  # Of each drawn token, among the kept classes.
    kept: Array


@dataclasses.dataclass(frozen=True)
class Policy:
    """It adds `length` tokens to each prompt."""

    model: Transformer
    length: int

    def generate(self, params: Params, prompts: Array, key: Array) -> Completions:
        size, prompt_length = prompts.shape
        table = params[TABLE].astype(self.model.dtype)  # Each token then reads half as much.
        cache = self.model.empty_cache(params, size, prompt_length + self.length)
        _, cache = self.model.extend(params, prompts[:, :-1], cache)

        def add_token(
            state: tuple[Array, Cache], position: Array
        ) -> tuple[tuple[Array, Cache], Completions]:
            last, cache = state
            hidden, cache = self.model.extend(params, last[:, None], cache, position)
            drawn = self.draw(jax.random.fold_in(key, position), hidden[:, 0], table)
            return (drawn.ids, cache), drawn

        positions = prompt_length - 1 + jnp.arange(self.length)
        _, drawn = jax.lax.scan(add_token, (prompts[:, -1], cache), positions)
        ids, log_probs, kept = (jnp.swapaxes(array, 0, 1) for array in drawn)
        return Completions(jnp.concatenate([prompts, ids], 1), log_probs, kept)

    def replay(self, params: Params, completions: Completions) -> tuple[Array, Array]:
        """Each drawn token's log-probability and the entropy, both among the kept classes."""
        hidden = self.model.hidden(params, completions.ids[:, :-1])[:, -self.length :]
        places = jnp.argmax(completions.kept == completions.ids[:, -self.length :, None], -1)
        return self.score(hidden, params[TABLE], completions.kept, places)

    def draw(self, key: Array, hidden: Array, table: Array) -> Completions:
        drawn = jaxlp.sample(key, jaxlp.Logits(hidden, table), top_p=TOP_P, max_kept=MAX_KEPT)
        assert drawn.kept is not None
        return Completions(drawn.ids, drawn.filtered_log_probs, drawn.kept)

    def score(self, hidden: Array, table: Array, kept: Array, places: Array) -> tuple[Array, Array]:
        found = jaxlp.log_probs(jaxlp.Logits(hidden, table).take(kept), places)
        assert found.values is not None
        return found.values, found.entropy


@dataclasses.dataclass(frozen=True)
class PlainPolicy(Policy):
    """The same in plain JAX. It draws from all the logits, and gathers the kept rows to train."""

    def draw(self, key: Array, hidden: Array, table: Array) -> Completions:
        logits = jnp.einsum("bd,vd->bv", hidden, table, preferred_element_type=jnp.float32)
        top, classes = jax.lax.top_k(logits, min(MAX_KEPT, len(table)))
        probabilities = jax.nn.softmax(top)
        survives = jnp.cumsum(probabilities, -1) - probabilities < TOP_P
        log_probs = jax.nn.log_softmax(jnp.where(survives, top, -jnp.inf))
        places = jax.random.categorical(key, log_probs)
        kept = jnp.where(survives, classes, -1)
        return Completions(_at(classes, places), _at(log_probs, places), kept)

    def score(self, hidden: Array, table: Array, kept: Array, places: Array) -> tuple[Array, Array]:
        rows = table[kept].astype(hidden.dtype)
        logits = jnp.einsum("btd,btkd->btk", hidden, rows, preferred_element_type=jnp.float32)
        log_probs = jnp.where(kept >= 0, jax.nn.log_softmax(logits, where=kept >= 0), 0)
        return _at(log_probs, places), -(jnp.exp(log_probs) * log_probs).sum(-1)


def _at(array: Array, places: Array) -> Array:
    return jnp.take_along_axis(array, places[..., None], -1)[..., 0]
