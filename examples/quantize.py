"""Reports a pretrained GPT-2's perplexity on a text file, and the bytes of its head, in each type.

Only the head is quantized. The layers below it run once, in f32. GPT-2's hidden states have a
large mean, which multiplies the head's rounding errors. The second figure takes that mean out of
them, and adds its exact logits as a bias.
"""

import argparse
import itertools

import jax
import jax.numpy as jnp

import jaxlp
from examples import text, training
from examples.gpt2 import check_length, load
from examples.transformer import TABLE, Transformer

# The type of code, and how many elements of a row share a scale.
FORMS = ("int8", None), ("float8_e4m3fn", None), ("int4", None), ("int4", 128), ("int4", 32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    text.add_file_argument(parser)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name or a folder")
    for name, default in (("windows", 32), ("length", 256)):
        parser.add_argument(f"--{name}", type=training.positive, default=default)
    arguments = parser.parse_args()
    corpus = text.read(arguments.file)
    params, heads, encode = load(arguments.model)
    check_length(arguments.length, params)
    windows = list(
        itertools.islice(text.batches(encode(corpus), 1, arguments.length), arguments.windows)
    )
    layers = jax.jit(Transformer(heads, jnp.float32).hidden)
    hidden = jnp.concatenate([layers(params, window[:, :-1]) for window in windows])
    labels = jnp.concatenate([window[:, 1:] for window in windows])

    table, mean = params[TABLE], hidden[0].mean(0)

    def report(name: str, head: jax.Array | jaxlp.Quantized) -> None:
        as_it_is = jaxlp.linear_cross_entropy(hidden, head, labels)
        centred = jaxlp.linear_cross_entropy(hidden - mean, head, labels, bias=table @ mean)
        perplexities = f"{jnp.exp(as_it_is):.2f}, or {jnp.exp(centred):.2f} centred"
        print(f"{name:22}{head.nbytes / 2**20:7.1f} MiB, perplexity {perplexities}")

    report("f32", table)
    report("bf16", table.astype(jnp.bfloat16))
    for code, block in FORMS:
        if block is None:
            report(code, jaxlp.quantize(table, code))
        elif table.shape[1] % block == 0:
            report(f"{code} in blocks of {block}", jaxlp.quantize(table, code, block=block))


if __name__ == "__main__":
    main()
