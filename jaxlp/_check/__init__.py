"""The checks of `python -m jaxlp`: small programs that reach each custom call, against float64."""

from jaxlp._check import loss, released, rows, slices

CHECKS = (*loss.CHECKS, *released.CHECKS, *rows.CHECKS, *slices.CHECKS)
