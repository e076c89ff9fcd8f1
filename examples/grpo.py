"""Teaches distilgpt2 to write without the letter e, by GRPO, and reports reward and entropy."""

import argparse
import dataclasses
import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm import tqdm

import jaxlp
from examples import gpt2, training
from examples.transformer import TABLE, Params, PlainTransformer, Transformer, plain_log_softmax

PROMPTS = ("My friend said", "Last night we", "The city is", "She wanted to")
PROMPT_LENGTH = 3  # In tokens.
RATE, ENTROPY_BONUS, KL_PENALTY = 5e-5, 0.02, 0.02
DTYPE = jnp.float32  # On a CPU, XLA's bf16 layers can be several times slower.


def reward(completion: str) -> int:
    """How many different words have no e. Repeats and single letters would be too easy."""
    words = set(re.findall("[a-z]{2,}", completion.lower()))
    return sum("e" not in word for word in words)


def advantages(rewards: np.ndarray) -> np.ndarray:
    """Standardizes the rewards among the completions of each prompt."""
    groups = rewards.reshape(len(PROMPTS), -1)
    centred = groups - groups.mean(1, keepdims=True)
    return (centred / (groups.std(1, keepdims=True) + 1e-6)).ravel()


@functools.partial(jax.jit, static_argnames=("model", "length"))
def sample(
    model: Transformer, params: Params, prompts: Array, length: int, key: Array
) -> tuple[Array, Array]:
    """Adds `length` tokens to each prompt, and returns the mean entropy of those choices too."""

    def extend(ids: Array, position: Array) -> tuple[Array, Array]:
        hidden = model.hidden(params, ids[:, :-1])  # Texts this short need no cache of keys.
        logits = jaxlp.Logits(hidden[:, position - 1], params[TABLE]).dense()
        chosen = jax.random.categorical(jax.random.fold_in(key, position), logits)
        return ids.at[:, position].set(chosen), jaxlp.log_probs(logits).entropy

    blank = jnp.pad(prompts, ((0, 0), (0, length)))
    ids, entropy = jax.lax.scan(extend, blank, PROMPT_LENGTH + jnp.arange(length))
    return ids, entropy.mean()


def score(logits: jaxlp.Logits, ids: Array) -> tuple[Array, Array]:
    """Each token's log-probability and entropy."""
    found = jaxlp.log_probs(logits, ids)
    assert found.values is not None
    return found.values, found.entropy


def plain_score(logits: jaxlp.Logits, ids: Array) -> tuple[Array, Array]:
    log_probs = plain_log_softmax(logits)
    values = jnp.take_along_axis(log_probs, ids[..., None], -1)[..., 0]
    return values, -(jnp.exp(log_probs) * log_probs).sum(-1)


class Batch(NamedTuple):
    ids: Array
    advantages: np.ndarray
    reference: Params  # An argument, because `jit` would compile a closure's arrays into the step.


@dataclasses.dataclass(frozen=True)
class Grpo:
    model: Transformer
    score: Callable[[jaxlp.Logits, Array], tuple[Array, Array]] = score

    def score_completions(self, params: Params, ids: Array) -> tuple[Array, Array]:
        logits = self.model.logits(params, ids[:, :-1], start=PROMPT_LENGTH - 1)
        return self.score(logits, ids[:, PROMPT_LENGTH:])

    def loss(self, params: Params, batch: Batch) -> Array:
        """A batch serves one step, so there is no older policy and no ratio to clip."""
        policy, entropy = self.score_completions(params, batch.ids)
        reference, _ = self.score_completions(batch.reference, batch.ids)
        kl = jnp.expm1(reference - policy) - (reference - policy)
        gain = batch.advantages[:, None] * policy + ENTROPY_BONUS * entropy - KL_PENALTY * kl
        return -gain.mean()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    for name, default in (("steps", 24), ("group", 8), ("length", 8)):
        parser.add_argument(f"--{name}", type=training.positive, default=default)
    parser.add_argument("--repeats", type=training.positive, default=3, help="of the timed step")
    arguments = parser.parse_args()
    if arguments.group < 2:
        parser.error("--group must be at least 2, since a prompt's completions are compared")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    reference, heads, encode = gpt2.load(arguments.model)
    gpt2.check_length(arguments.length, reference, besides=PROMPT_LENGTH)
    decode = gpt2.load_tokenizer(gpt2.locate(arguments.model, "tokenizer.json")).decode
    prompts = np.repeat([encode(prompt)[:PROMPT_LENGTH] for prompt in PROMPTS], arguments.group, 0)
    model = Transformer(heads, DTYPE)
    step, state = training.make_step(Grpo(model).loss, RATE), training.start(reference)

    mean_rewards, entropies = [], []
    for index in (bar := tqdm(range(arguments.steps), unit="step")):
        ids, entropy = sample(model, state.params, prompts, arguments.length, jax.random.key(index))
        rewards = np.array([reward(decode(row[PROMPT_LENGTH:])) for row in ids.tolist()])
        batch = Batch(ids, advantages(rewards), reference)
        state, _ = step(state, batch)
        mean_rewards.append(rewards.mean())
        entropies.append(float(entropy))
        bar.set_postfix_str(f"reward {rewards.mean():.2f}, entropy {entropy:.2f}", refresh=False)

    for name, history in (("Reward", mean_rewards), ("Entropy", entropies)):
        periods = np.array_split(history, min(len(history), 6))
        print(f"{name}, from first to last:", *(f"{period.mean():.2f}" for period in periods))
    for row in ids[:: arguments.group].tolist():
        print(f"  {decode(row)!a}")

    plain = Grpo(PlainTransformer(heads, DTYPE), plain_score)
    for name, each in (("jaxlp", step), ("plain JAX", training.make_step(plain.loss, RATE))):
        print(
            f"{name:10}{training.cost(each, reference, batch, arguments.repeats)}, without sampling"
        )


if __name__ == "__main__":
    main()
