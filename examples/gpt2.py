"""Loads a pretrained GPT-2, from Hugging Face or a folder, for `examples.transformer` to run."""

import json
import pathlib
import re
from collections.abc import Callable
from typing import Any

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers

from examples import text
from examples.transformer import Params

Encoder = Callable[[str], np.ndarray]

# The attention masks, and a copy of the table.
UNUSED_ARRAYS = re.compile(r"\.attn\.(masked_)?bias$|^lm_head")


def locate(model: str, file: str) -> pathlib.Path:
    """One of a model's files, in its folder or from Hugging Face."""
    if pathlib.Path(model).is_dir():
        return pathlib.Path(model, file)
    return pathlib.Path(huggingface_hub.hf_hub_download(model, file))


def load_tokenizer(path: pathlib.Path) -> Any:
    tokenizer = tokenizers.Tokenizer.from_str(text.read(path))
    # From tokenizers 1.0 on, only a compiled one encodes.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def load_encoder(path: pathlib.Path) -> Encoder:
    tokenizer = load_tokenizer(path)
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


def check_length(length: int, params: Params, besides: int = 0) -> None:
    """Exits unless the model has positions for `length` tokens, `besides` some others."""
    most = len(params["wpe.weight"]) - besides
    if length > most:
        raise SystemExit(f"--length must be at most {most} for this model.")
