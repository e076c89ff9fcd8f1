"""Reads training text, and cuts it into batches."""

import codecs
import collections
import itertools
import pathlib
import re
import unicodedata
from collections.abc import Iterator

import numpy as np

# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read(path: pathlib.Path | None) -> str:
    """The file's text with plain newlines, or CPython's documentation. Exits if it cannot."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics[name] for name in sorted(topics))
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}.") from error
    encoding = _encoding_of(data)
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise SystemExit(
            f"{path} is not valid {encoding} at byte {error.start}. Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise SystemExit(f"{path} holds NUL characters, so it is not text.")
    if not text.strip():
        raise SystemExit(f"{path} is empty.")
    return unicodedata.normalize("NFC", re.sub("\r\n?", "\n", text))


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero bytes of its spaces and Latin letters.
    even, odd = data[::2].count(0), data[1::2].count(0)
    return (
        "utf-8"
        if abs(even - odd) <= max(len(data) // 20, 1)
        else "utf-16-le"
        if odd > even
        else "utf-16-be"
    )


def words(text: str) -> list[str]:
    return re.findall(r"\w+|[^\w\s]", text)


def encode(text: str, most: int = 16384) -> tuple[np.ndarray, int]:
    """Ids of words by frequency, with one id for all rarer ones, and the number of ids."""
    tokens = words(text)
    ranked = collections.Counter(tokens).most_common(most - 1)
    ids = {word: rank for rank, (word, _) in enumerate(ranked)}
    return np.array([ids.get(token, len(ids)) for token in tokens], np.int32), len(ids) + 1


def batches(ids: np.ndarray, size: int, length: int) -> Iterator[np.ndarray]:
    """Endless random `[size, length + 1]` windows: the inputs, and the labels one step later."""
    if len(ids) <= length:
        raise SystemExit(f"The text has {len(ids)} tokens; training needs at least {length + 1}.")
    rng, windows = (
        np.random.default_rng(0),
        np.lib.stride_tricks.sliding_window_view(ids, length + 1),
    )
    return (windows[rng.integers(len(windows), size=size)] for _ in itertools.count())
