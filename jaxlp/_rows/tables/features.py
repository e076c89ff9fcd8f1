"""The features of a group, as its operations take them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxlp._core.arguments import check_count
from jaxlp._core.sharding.signature import Axes, Operand
from jaxlp._core.types import Size
from jaxlp._rows.types import Feature


def for_kernels(features: Sequence[Feature], weight_dtype: np.dtype) -> tuple[Feature, ...]:
    check_count("batch", sum(feature.ids.size for feature in features), "ids")
    weights = [None if f.weights is None else f.weights.astype(weight_dtype) for f in features]
    return tuple(replace(f, weights=own) for f, own in zip(features, weights, strict=True))


class FeatureAxes:
    """Names for the axes of features. Leading axes of equal place and size share a name.

    A mesh axis splits only one name, so every device pools all the bags of a batch's other sizes.

    Attributes:
      bags: the axes of each feature's bags.
      inner: the axes that run through bags or lists of them, which cannot be split.
      new_sizes: the sizes of the axes that only bags have.
    """

    def __init__(self, features: Sequence[Feature]) -> None:
        self.operands: tuple[Feature, ...] = ()
        self.bags: list[Axes] = []
        self.inner: Axes = ()
        self.new_sizes: dict[str, Size] = {}
        names: dict[tuple[int, Size], str] = {}
        for i, feature in enumerate(features):
            places = enumerate(feature.ids.shape[:-1])
            lists = tuple(names.setdefault(place, f"token{len(names)}") for place in places)
            slots = Operand(*lists, f"slots{i}")
            self.operands += (Feature(slots, Operand(*lists, f"bounds{i}"), slots),)
            self.inner += (f"slots{i}", f"bounds{i}", f"bags{i}")
            ragged = {} if feature.offsets is None else {f"bags{i}": feature.bags_shape[-1]}
            self.bags.append((*lists, *ragged))
            self.new_sizes |= ragged
        self.leading: Axes = tuple(names.values())
