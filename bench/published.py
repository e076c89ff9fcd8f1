"""The results that the pages show: their files, and the rows that stand for each kind of work."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Collection

from bench import digest, records
from bench.records import Record

# What the pages call each results file, in their order.
_MACHINES = {"zen5": "Zen 5", "h100": "H100", "h200": "H200"}
# The file that the pictures show.
PICTURED = "zen5"
# The target in scratch.json that a machine's programs are compiled for.
_TARGETS = {"zen5": "CPU, avx512_bf16"}
# Each kind of work, by the start of its workloads' names.
KINDS = {
    "loss, ": "loss",
    "loss and gradient": "loss and gradient",
    "loss and tangent": "loss and tangent",
    "loss Hessian": "loss, Hessian product",
    "log-probs": "log-probabilities, entropy and gradient",
    "KL": "KL divergence and gradient",
    "small KL": "small KL and gradient",
    "JSD": "JSD and gradient",
    "soft targets": "soft targets and gradient",
    "top 64 and": "top 64 and gradient",
    "linear gradients": "linear loss and gradients",
    "linear tangent": "linear loss and tangent",
    "linear Hessian": "linear loss, Hessian product",
    "linear gradients by": "linear loss and gradients, by map_logits",
    "linear Fisher": "Fisher product of a head",
    "few tokens, logits": "logits of one token",
    "few tokens, top": "top 50 of one token",
    "lookup, ": "lookup",
    "lookup gradient": "lookup's gradient",
    "bags, ": "bags",
    "ragged bags": "ragged bags",
    "bags and gradient": "bags and gradient",
    "sparse step": "sparse step",
    "table step, row-wise Adagrad": "Adagrad step on 26 tables",
}
# The kinds in the README's chart.
IN_SUMMARY = (
    "loss and gradient",
    "loss and tangent",
    "log-probabilities, entropy and gradient",
    "linear loss and gradients",
    "lookup",
    "lookup's gradient",
    "ragged bags",
    "Adagrad step on 26 tables",
)
# The batch and the contenders whose scratch that chart gives.
SUMMARY_TOKENS = 16384
IN_SCRATCH = "jaxlp", "JAX", "JAX with lax.map"
# On a new card: the chart's kinds, and the divergences, which take the most instructions a class.
_TIMED_FIRST = (*IN_SUMMARY, "KL divergence and gradient", "JSD and gradient")
# The start of the names of the rows with sampled gradients, and two of their contenders. They are
# not like for like, so they are of no kind and have a table of their own.
SAMPLED = "sampled"
EXACT = "jaxlp, exact"
FEWER_SAMPLES = "jaxlp with 64 samples"
# The starts of the names of the rows that have a second ratio, and the contender that it is to: a
# sort, or jaxlp on the part of the work that nothing can avoid.
BY_SORT = "JAX by a sort"
PRODUCT_ALONE = "jaxlp, the product alone"
UNMASKED = "jaxlp without masks"
BY_LOG_PROBS = "jaxlp by log_probs"
BESIDE = {"draw,": BY_SORT, "draw from": PRODUCT_ALONE, "masked": UNMASKED, "take": BY_LOG_PROBS}
IN_BF16 = "jaxlp in bf16"
QUANTIZED = {"quantized": IN_BF16}
UNCLIPPED = "jaxlp without the clip"
GIVEN_NORM = "jaxlp given the norm"
TABLE_SETS = ("unpooled", ""), ("clipped", GIVEN_NORM), ("clipped", UNCLIPPED)
MANY_TABLES = "1000 tables"  # The start of the names of the rows that are about compiling.
_IN_SWEEP = re.compile(r"linear gradients, (\d+) x 768 x 50257")


def first_of_each_kind(suite: Collection[str]) -> dict[str, str]:
    """The workloads that stand for the kinds of work, by their kind."""
    found = {}
    for start, kind in KINDS.items():
        if names := [name for name in suite if name.startswith(start)]:
            found[kind] = names[0]
    return found


def ten_headlines(suite: Collection[str]) -> list[str]:
    """The workloads to time before any other on a new card."""
    return [first_of_each_kind(suite)[kind] for kind in _TIMED_FIRST]


def _by_tokens(rows: Record) -> dict[int, Record]:
    found = {int(match[1]): rows[name] for name in rows if (match := _IN_SWEEP.fullmatch(name))}
    return dict(sorted(found.items()))


@dataclasses.dataclass(frozen=True)
class Machine:
    """A results file, and the cases of scratch.json that were compiled for its hardware."""

    name: str
    results: Record
    compiled: Record = dataclasses.field(default_factory=dict)

    @property
    def rows(self) -> Record:
        return self.results["workloads"]

    def jaxlp_versions(self) -> list[str]:
        return sorted({row["jaxlp"] for row in self.rows.values()})

    def earlier_rows(self) -> list[str]:
        """Those measured with other code than the present, or before there were digests."""
        present = {digest.of_code(device) for device in ("cpu", "cuda")}
        return [name for name, row in self.rows.items() if row.get("kernels") not in present]

    def headlines(self) -> dict[str, str]:
        """The suite's first workload of each kind. No later one stands in if it is missing."""
        suite = self.results.get("suite") or list(self.rows)
        return {kind: name for kind, name in first_of_each_kind(suite).items() if name in self.rows}

    def summary_ratios(self) -> dict[str, float]:
        """The fastest peer's time over jaxlp's, by the kind of work."""
        names = self.headlines()
        return {kind: records.fastest_peer(self.rows[names[kind]])[1] for kind in IN_SUMMARY}

    def summary_scratch(self) -> dict[str, int]:
        sizes = self.sweep_scratch()[SUMMARY_TOKENS]
        return {name: sizes[name] for name in IN_SCRATCH}

    def sweep_times(self) -> dict[int, Record]:
        """The rows of the linear loss's gradients on GPT-2's head, by their tokens."""
        return _by_tokens(self.rows)

    def sweep_scratch(self) -> dict[int, dict[str, int]]:
        """Each contender's bytes in that work, from the timed rows and the compiled cases."""
        found = {tokens: dict(case) for tokens, case in _by_tokens(self.compiled).items()}
        for tokens, row in self.sweep_times().items():
            timed = {name: each["scratch_bytes"] for name, each in row["contenders"].items()}
            found[tokens] = timed | found.get(tokens, {})
        return dict(sorted(found.items()))

    def fingerprint(self) -> str:
        """A picture holds this, so that a test can tell when it is out of date."""
        return hashlib.sha256(json.dumps(dataclasses.asdict(self)).encode()).hexdigest()


@dataclasses.dataclass(frozen=True)
class Published:
    """The machines by the names of their files, and scratch.json."""

    machines: dict[str, Machine]
    scratch: Record = dataclasses.field(default_factory=dict)


def load() -> Published:
    scratch = records.read(records.SCRATCH)
    files = {path.stem for path in records.RESULTS.glob("*.json") if path != records.SCRATCH}
    machines = {}
    for file in dict.fromkeys([*_MACHINES, *sorted(files)]):
        if file in files:
            results = records.read(records.RESULTS / f"{file}.json")
            compiled = scratch[_TARGETS[file]]["cases"] if file in _TARGETS else {}
            machines[file] = Machine(_MACHINES.get(file, file), results, compiled)
    return Published(machines, scratch)
