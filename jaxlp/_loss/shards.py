"""A softmax whose classes are split over devices: each one's operands, and merging its results."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.arithmetic import times
from jaxlp._core.specs import MeshAxes
from jaxlp._core.split import Split
from jaxlp._core.types import Arrays, pick
from jaxlp._loss.temperature import decay, tempered
from jaxlp._loss.types import NO_LABEL, SUMS, RowOptions


def own_operands(x: Arrays, options: RowOptions) -> Arrays:
    """In terms of this device's classes alone."""
    classes = options.classes
    if not classes.axes:
        return x
    own = {"class_limit": classes.real_length[None]}
    if "labels" in x:
        elsewhere = jnp.where(x["labels"] == options.skip_label, options.skip_label, NO_LABEL)
        own["labels"] = classes.local(x["labels"], elsewhere)
    if "picks" in x:
        own["picks"] = classes.local(x["picks"], NO_LABEL)
    if "class_weights" in x:
        weights = x["class_weights"]
        padding = [(0, 0)] * (weights.ndim - 1) + [(0, classes.padded_total - classes.total)]
        weights = jnp.pad(weights, padding)
        own["class_weights"] = jax.lax.dynamic_slice_in_dim(
            weights, classes.start, classes.length, -1
        )
    return x | own


def in_all_classes(own_classes: Array, classes: Split) -> Array:
    """From this device's numbers for its classes to everyone's."""
    if not classes.axes:
        return own_classes
    return jnp.where(own_classes == NO_LABEL, NO_LABEL, own_classes + classes.start)


def total_weight(x: Arrays, count: Array | int, like: Array) -> Array:
    """The sum of the class weights of each row, or `count` if there are none."""
    weight = x["class_weights"].sum(-1) if "class_weights" in x else jnp.asarray(count)
    return jnp.expand_dims(weight.astype(like.dtype), range(weight.ndim, like.ndim))


def merged(own: Arrays, x: Arrays, options: RowOptions, over: MeshAxes) -> Arrays:
    """The statistics of the devices along `over`, from each one's own. Differentiable."""
    if not over:
        return own
    constants = {"max": jax.lax.pmax(own["max"], over)}
    rise = constants["max"] - own["max"]
    sums = pick(own, SUMS)
    if options.around_top:
        constants["argmax"] = jax.lax.pmin(jnp.where(rise == 0, own["argmax"], NO_LABEL), over)
        beaten = (own["argmax"] != constants["argmax"]) & (own["argmax"] != NO_LABEL)
        sums = _with_pivot_in_sums(own, x, beaten)

    factor, live_rise = decay(x, rise)
    sums["rest"] *= factor
    if "moment" in sums:
        sums["moment"] = sums["moment"] * factor + sums["rest"] * live_rise
    if options.smoothing:
        weight = total_weight(own_operands(x, options), options.classes.real_length, rise)
        sums["gap"] += times(weight, rise)
    if "target_gap" in sums:
        sums["target_gap"] += times(sums["target_mass"], rise)
    return constants | _summed(sums, over)


def _with_pivot_in_sums(own: Arrays, x: Arrays, beaten: Array) -> Arrays:
    """Where another device has the larger logit, this one's pivot becomes an ordinary class."""
    sums = pick(own, SUMS)
    depth = jnp.where(beaten, own["max"] - own["pivot_logit"], 0)  # 0, but it has a derivative.
    term = jnp.where(beaten, jnp.exp(-tempered(x, depth)), 0)
    sums["rest"] += term
    sums["moment"] += term * depth
    sums["pivot_logit"] = jnp.where(beaten, 0, own["pivot_logit"])
    if "pivot_target" in sums:
        share = jnp.where(beaten, own["pivot_target"], 0)
        sums["target_mass"] += share
        sums["target_gap"] += share * depth
        sums["pivot_target"] = jnp.where(beaten, 0, own["pivot_target"])
    return sums


def _summed(sums: Arrays, over: MeshAxes) -> Arrays:
    """In one collective."""
    names = [name for name in sums if name != "picked"]
    parts = [sums[name][..., None] for name in names] + list(pick(sums, ["picked"]).values())
    total = jax.lax.psum(jnp.concatenate(parts, -1), over)
    found = {name: total[..., place] for place, name in enumerate(names)}
    return found | {"picked": total[..., len(names) :]} if "picked" in sums else found
