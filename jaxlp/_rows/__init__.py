"""Lookups, bags and updates of a table's rows."""

from jaxlp._rows.embedding import embedding
from jaxlp._rows.embedding_bag import embedding_bag
from jaxlp._rows.quantize import quantize
from jaxlp._rows.quantized import Quantized
from jaxlp._rows.sparse import take_rows
from jaxlp._rows.tables.checks import Bags
from jaxlp._rows.tables.table import Table
from jaxlp._rows.tables.table_set import TableSet
from jaxlp._rows.writes import add_rows, set_rows

__all__ = [
    "Bags",
    "Quantized",
    "Table",
    "TableSet",
    "add_rows",
    "embedding",
    "embedding_bag",
    "quantize",
    "set_rows",
    "take_rows",
]
