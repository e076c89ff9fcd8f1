"""Reads training text, and cuts it into batches."""

import argparse
import collections
import itertools
import pathlib
import re
import unicodedata
from collections.abc import Iterator

import numpy as np


def add_file_argument(parser: argparse.ArgumentParser) -> None:
    """The optional `file` that `read` takes."""
    parser.add_argument(
        "file", nargs="?", type=pathlib.Path, help="default: CPython's documentation"
    )


def read(path: pathlib.Path | None) -> str:
    """The text of a UTF-8 file, or CPython's documentation. Exits if it cannot."""
    if path is None:
        from pydoc_data.topics import topics

        # Some topics contain others whole.
        return without_repeats("\n".join(topics[name] for name in sorted(topics)))
    try:
        text = path.read_text(encoding="utf-8-sig")  # Drops a byte-order mark, if there is one.
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from error
    if "\0" in text:
        raise SystemExit(f"{path} holds NUL characters, as UTF-16 does. Save it as UTF-8 text.")
    if not text.strip():
        raise SystemExit(f"{path} is empty.")
    return unicodedata.normalize("NFC", text)


def without_repeats(text: str) -> str:
    """Keeps the first copy of each paragraph, so that none is both trained on and held out."""
    return "\n\n".join(dict.fromkeys(text.split("\n\n")))


def words(text: str) -> list[str]:
    return re.findall(r"\w+|[^\w\s]", text)


def encode(text: str, most: int = 16384) -> tuple[np.ndarray, int]:
    """Ids of words by frequency, with one id for all rarer ones, and the number of ids."""
    tokens = words(text)
    ranked = collections.Counter(tokens).most_common(most - 1)
    ids = {word: rank for rank, (word, _) in enumerate(ranked)}
    return np.array([ids.get(token, len(ids)) for token in tokens], np.int32), len(ids) + 1


def hold_out_a_tenth(ids: np.ndarray, length: int) -> list[np.ndarray]:
    """The ids to train on and the last tenth, each with room for a window of `batches`."""
    if len(ids) < (least := 10 * (length + 1)):
        raise SystemExit(f"The text has {len(ids)} tokens; holding a tenth out needs {least}.")
    return np.split(ids, [len(ids) - len(ids) // 10])


def batches(ids: np.ndarray, size: int, length: int, seed: int = 0) -> Iterator[np.ndarray]:
    """Endless random `[size, length + 1]` windows: the inputs, and the labels one step later."""
    if len(ids) <= length:
        raise SystemExit(f"The text has {len(ids)} tokens; training needs at least {length + 1}.")
    rng = np.random.default_rng(seed)
    windows = np.lib.stride_tricks.sliding_window_view(ids, length + 1)
    return (windows[rng.integers(len(windows), size=size)] for _ in itertools.count())
