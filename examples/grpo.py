"""Teaches distilgpt2 to write without the letter e, by GRPO, and reports reward and cost."""

import argparse
import dataclasses
import functools
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm import tqdm

from examples import gpt2, training
from examples.policy import Completions, PlainPolicy, Policy
from examples.transformer import Params, PlainTransformer, Transformer

PROMPTS = ("My friend said", "Last night we", "The city is", "She wanted to")
PROMPT_LENGTH = 3  # In tokens.
RATE, ENTROPY_BONUS, KL_PENALTY = 5e-5, 0.02, 0.02


def reward(completion: str) -> int:
    """How many different words have no e. Repeats and single letters would be too easy."""
    words = set(re.findall("[a-z]{2,}", completion.lower()))
    return sum("e" not in word for word in words)


def advantages(rewards: np.ndarray) -> np.ndarray:
    """Standardizes the rewards among the completions of each prompt."""
    groups = rewards.reshape(len(PROMPTS), -1)
    centred = groups - groups.mean(1, keepdims=True)
    return (centred / (groups.std(1, keepdims=True) + 1e-6)).ravel()


class Batch(NamedTuple):
    completions: Completions
    advantages: np.ndarray
    reference: Params  # An argument, because `jit` would compile a closure's arrays into the step.


@dataclasses.dataclass(frozen=True)
class Grpo:
    policy: Policy

    def loss(self, params: Params, batch: Batch) -> Array:
        """Every term is about the classes that the sampler kept, and no others."""
        log_probs, entropy = self.policy.replay(params, batch.completions)
        reference, _ = self.policy.replay(batch.reference, batch.completions)
        # A batch serves one step, so only roundings keep this ratio from 1. It needs no clip.
        ratio = jnp.exp(log_probs - batch.completions.log_probs)
        kl = jnp.expm1(reference - log_probs) - (reference - log_probs)
        gain = batch.advantages[:, None] * ratio + ENTROPY_BONUS * entropy - KL_PENALTY * kl
        return -gain.mean()


def compare(policy: Policy, prompts: np.ndarray, batch: Batch, repeats: int) -> None:
    """Prints what generating a batch and training on it cost, with jaxlp and with plain JAX."""
    plain = PlainPolicy(PlainTransformer(policy.model.heads, attends_in_f32=True), policy.length)
    inputs = batch.reference, prompts, jax.random.key(0)
    for name, each in (("jaxlp", policy), ("plain JAX", plain)):
        generate = jax.jit(each.generate).lower(*inputs).compile()
        call = functools.partial(generate, *inputs)
        print(f"{name:10}generates in {training.cost_of_call(generate, call, repeats, 'batch')}")
        step = training.make_step(Grpo(each).loss, RATE)
        print(f"{name:10}trains in    {training.cost(step, batch.reference, batch, repeats)}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    for name, default in (("steps", 18), ("group", 8), ("length", 24)):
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
    policy = Policy(Transformer(heads, attends_in_f32=True), arguments.length)
    generate = jax.jit(policy.generate)
    step, state = training.make_step(Grpo(policy).loss, RATE), training.start(reference)

    mean_rewards, survivors = [], []
    for index in (bar := tqdm(range(arguments.steps), unit="step")):
        completions = generate(state.params, prompts, jax.random.key(index))
        texts = [decode(row[PROMPT_LENGTH:]) for row in completions.ids.tolist()]
        rewards = np.array([reward(text) for text in texts])
        batch = Batch(completions, advantages(rewards), reference)
        state, _ = step(state, batch)
        mean_rewards.append(rewards.mean())
        survivors.append(float((completions.kept >= 0).sum(-1).mean()))
        bar.set_postfix_str(f"reward {rewards.mean():.2f}", refresh=False)

    for name, history in (("Reward", mean_rewards), ("Kept classes", survivors)):
        periods = np.array_split(history, min(len(history), 6))
        print(f"{name}, from first to last:", *(f"{period.mean():.2f}" for period in periods))
    for row in completions.ids[:: arguments.group].tolist():
        print(f"  {decode(row)!a}")
    compare(policy, prompts, batch, arguments.repeats)


if __name__ == "__main__":
    main()
