"""Fine-tunes a pretrained GPT-2 on a text file, and estimates the Hessian's top eigenvalue."""

import argparse
import json
import pathlib
import re
from collections.abc import Callable
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
import tokenizers

from examples import text, training
from examples.transformer import Params, PlainTransformer, Transformer

Encoder = Callable[[str], np.ndarray]

# The attention masks, and a copy of the table.
UNUSED_ARRAYS = re.compile(r"\.attn\.(masked_)?bias$|^lm_head")


def locate(model: str, file: str) -> pathlib.Path:
    """One of a model's files, in its folder or from Hugging Face."""
    if pathlib.Path(model).is_dir():
        return pathlib.Path(model, file)
    return pathlib.Path(huggingface_hub.hf_hub_download(model, file))


def load_encoder(path: pathlib.Path) -> Encoder:
    tokenizer = tokenizers.Tokenizer.from_str(text.read(path))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on, only a compiled one encodes.
        tokenizer = tokenizer.compile()
    return lambda corpus: np.array(tokenizer.encode(corpus).ids, np.int32)


def load(name: str) -> tuple[Params, int, Encoder]:
    """The parameters, the number of heads and the tokenizer."""
    try:
        config = json.loads(locate(name, "config.json").read_bytes())
        if config.get("model_type") != "gpt2":
            raise SystemExit(f"{name} is a {config.get('model_type')} model, not a gpt2.")
        arrays = safetensors.numpy.load_file(locate(name, "model.safetensors"))
        encode = load_encoder(locate(name, "tokenizer.json"))
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise SystemExit(f"Cannot load the model {name}: {error}") from error
    params = {
        key.removeprefix("transformer."): jnp.asarray(array, jnp.float32)
        for key, array in arrays.items()
        if not UNUSED_ARRAYS.search(key)
    }
    return params, config["n_head"], encode


def top_eigenvalue(loss: training.Loss, params: Params, batch: Any, iterations: int) -> list[float]:
    """Power iteration, with forward-over-reverse products. Returns each round's estimate."""

    @jax.jit
    def iterate(params: Params, vector: Params) -> tuple[Params, jax.Array]:
        unit = optax.tree.scale(1 / optax.tree.norm(vector), vector)
        _, product = jax.jvp(lambda p: jax.grad(loss)(p, batch), (params,), (unit,))
        return product, optax.tree.vdot(unit, product)

    vector, estimates = optax.tree.random_like(jax.random.key(0), params), []
    for _ in range(iterations):
        vector, estimate = iterate(params, vector)
        estimates.append(float(estimate))
    return estimates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file", nargs="?", type=pathlib.Path, help="default: CPython's documentation"
    )
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    for name, default in (("steps", 20), ("batch", 4), ("length", 128), ("iterations", 8)):
        parser.add_argument(f"--{name}", type=training.positive, default=default)
    arguments = parser.parse_args()
    corpus = text.read(arguments.file)
    params, heads, encode = load(arguments.model)
    if arguments.length > (most := len(params["wpe.weight"])):
        parser.error(f"--length must be at most {most} for this model")
    batches = text.batches(encode(corpus), arguments.batch, arguments.length)
    model, probe = Transformer(heads), next(batches)

    before = jax.jit(model.loss)(params, probe)
    params, _ = training.run(training.make_step(model.loss, 5e-5), params, batches, arguments.steps)
    print(f"Loss on one batch: {before:.3f} before, {jax.jit(model.loss)(params, probe):.3f} after")
    estimates = top_eigenvalue(
        Transformer(heads, jnp.float32).loss, params, probe[:1], arguments.iterations
    )
    print("Eigenvalue of largest size, by iteration:", " ".join(f"{x:.1f}" for x in estimates))
    for name, each in (("jaxlp", model), ("plain JAX", PlainTransformer(heads))):
        cost = training.cost(training.make_step(each.loss, 5e-5), params, probe, repeats=3)
        print(f"{name:10}{cost}")


if __name__ == "__main__":
    main()
