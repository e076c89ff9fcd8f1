"""Distils GPT-2 into distilgpt2 on a text file, and reports the divergence on held-out text."""

import argparse
import dataclasses
import itertools
import statistics
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxlp
from examples import gpt2, text, training
from examples.transformer import Params, PlainTransformer, Transformer, plain_log_softmax

RATE = 1e-4
DTYPE = jnp.float32  # On a CPU, XLA's bf16 layers can be several times slower.


class Batch(NamedTuple):
    ids: np.ndarray
    teacher: Params  # An argument, because `jit` would compile a closure's arrays into the step.


@dataclasses.dataclass(frozen=True)
class Distillation:
    student: Transformer
    teacher: Transformer
    divergence: Callable[[jaxlp.Logits, jaxlp.Logits], Array] = jaxlp.divergence

    def loss(self, params: Params, batch: Batch) -> Array:
        """The mean of KL(teacher, student) over the tokens."""
        ids = jnp.asarray(batch.ids)
        student = self.student.logits(params, ids)
        teacher = self.teacher.logits(batch.teacher, ids)
        return self.divergence(student, teacher)


def plain_divergence(student: jaxlp.Logits, teacher: jaxlp.Logits) -> Array:
    log_student, log_teacher = plain_log_softmax(student), plain_log_softmax(teacher)
    return (jnp.exp(log_teacher) * (log_teacher - log_student)).sum(-1).mean()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    text.add_file_argument(parser)
    parser.add_argument("--student", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--teacher", default="openai-community/gpt2", help="a name or a folder")
    for name, default in (("steps", 40), ("batch", 4), ("length", 64), ("held-out-batches", 8)):
        parser.add_argument(f"--{name}", type=training.positive, default=default)
    parser.add_argument("--repeats", type=training.positive, default=3, help="of the timed step")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    corpus = text.without_repeats(text.read(arguments.file))
    params, student_heads, encode = gpt2.load(arguments.student)
    teacher, teacher_heads, teacher_encode = gpt2.load(arguments.teacher)
    gpt2.check_length(arguments.length, params)
    gpt2.check_length(arguments.length, teacher)
    ids = encode(corpus)
    if not np.array_equal(ids, teacher_encode(corpus)):
        raise SystemExit("The student and the teacher must have the same tokenizer.")

    batches, unseen = (
        (
            Batch(window[:, :-1], teacher)  # The teacher takes the place of the labels.
            for window in text.batches(part, arguments.batch, arguments.length)
        )
        for part in text.hold_out_a_tenth(ids, arguments.length)
    )
    held_out = list(itertools.islice(unseen, arguments.held_out_batches))
    ours = Distillation(Transformer(student_heads, DTYPE), Transformer(teacher_heads, DTYPE))
    step, evaluate = training.make_step(ours.loss, RATE), jax.jit(ours.loss)

    before = statistics.fmean(float(evaluate(params, batch)) for batch in held_out)
    params, _ = training.run(step, params, batches, arguments.steps)
    after = statistics.fmean(float(evaluate(params, batch)) for batch in held_out)
    print(f"Held-out divergence, in nats a token: {before:.3f} before, {after:.3f} after")

    plain = Distillation(
        PlainTransformer(student_heads, DTYPE),
        PlainTransformer(teacher_heads, DTYPE),
        plain_divergence,
    )
    for name, each in (("jaxlp", step), ("plain JAX", training.make_step(plain.loss, RATE))):
        print(f"{name:10}{training.cost(each, params, held_out[0], arguments.repeats)}")


if __name__ == "__main__":
    main()
