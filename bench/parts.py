"""The generated parts of the pages. One lies between `<!-- PART [FILE] -->` and `<!-- end -->`."""

import functools
import re
from collections.abc import Callable, Iterable

from bench import markdown, raw, records
from bench.published import (
    BESIDE,
    EXACT,
    FEWER_SAMPLES,
    IN_SCRATCH,
    MANY_TABLES,
    QUANTIZED,
    SAMPLED,
    SUMMARY_TOKENS,
    TABLE_SETS,
    Machine,
    Published,
)
from bench.records import Record

# Runs differ by about this factor, so a smaller lead is a tie.
_TIE = 1.15


def _age(machine: Machine) -> str:
    """A sentence that says which code the figures are from."""
    earlier, rows = len(machine.earlier_rows()), len(machine.rows)
    measured = f"The figures are from jaxlp {' and '.join(machine.jaxlp_versions())}"
    if not earlier:
        return f"{measured}, with the present code."
    if earlier == rows:
        return f"{measured}, and the code has changed since."
    return f"{measured}, and the code has changed since {earlier} of the {rows} rows were timed."


def _marks(machine: Machine) -> dict[str, str]:
    """What follows each row's name. Where all rows are earlier, `_age` says enough."""
    earlier = machine.earlier_rows()
    marked = earlier if len(earlier) < len(machine.rows) else []
    return {name: " (earlier code)" if name in marked else "" for name in machine.rows}


def _summary(machine: Machine) -> str:
    """The README's chart in words."""
    ratios = {kind: f"{ratio:.1f}" for kind, ratio in machine.summary_ratios().items()}
    ours, plain, _ = map(markdown.mebibytes, machine.summary_scratch().values())
    lines = [
        f"On two cores of an AMD {machine.name}, the loss and its gradient run"
        f" {ratios['loss and gradient']} times as fast as in the fastest other",
        f"library, and a recommender's step runs {ratios['Adagrad step on 26 tables']} times as"
        f" fast. Training GPT-2's head on {SUMMARY_TOKENS} tokens",
        f"takes {ours} MiB of scratch memory, where plain JAX takes {plain} MiB.",
    ]
    if machine.earlier_rows():
        lines.append(_age(machine))
    return "\n".join(lines)


def _headlines(machine: Machine) -> str:
    marks = _marks(machine)
    lines = []
    for name in machine.headlines().values():
        row = machine.rows[name]
        peer, ratio = records.fastest_peer(row)
        ours, theirs = row["contenders"]["jaxlp"], row["contenders"][peer]
        times = [markdown.milliseconds(ours["seconds"]), f"{ratio:.2f}"]
        scratch = " / ".join(markdown.mebibytes(each["scratch_bytes"]) for each in (ours, theirs))
        errors = " / ".join(markdown.error(each["error"]) for each in (ours, theirs))
        lines.append([name + marks[name], peer, *times, scratch, errors])
    header = "Workload", "Fastest peer", "jaxlp, ms", "Ratio", "Scratch, MiB", "Error"
    paragraphs = (
        f"{raw.conditions(machine.results)}\n{_age(machine)}",
        markdown.table(header, lines, text_columns=2),
        raw.absent_peers(machine.results),
    )
    return "\n\n".join(filter(None, paragraphs))


def _losses(machine: Machine) -> str:
    """Of all the rows, and not only the headlines."""
    marks = _marks(machine)
    lines = []
    rows = {name: row for name, row in machine.rows.items() if not name.startswith(SAMPLED)}
    for name, row in rows.items():
        peer, ratio = records.fastest_peer(row)
        if ratio < _TIE:
            lines.append([name + marks[name], peer, f"{ratio:.2f}"])
    count = (
        f"On the {machine.name}, the ratio is below {_TIE} in {len(lines)} of the"
        f" {len(rows)} measured rows."
    )
    header = "Workload", "Fastest peer", "Ratio"
    return f"{count}\n\n{markdown.table(header, lines, text_columns=2)}" if lines else count


def _sampled(machine: Machine) -> str:
    marks = _marks(machine)
    lines = []
    for name in (name for name in machine.rows if name.startswith(SAMPLED)):
        found = machine.rows[name]["contenders"]
        peer, _ = records.fastest_peer(machine.rows[name])
        labels = {peer: f"exact, by {peer}", EXACT: "exact", "jaxlp": "256", FEWER_SAMPLES: "64"}
        for contender, label in labels.items():
            own = found[contender]
            ratios = (f"{found[other]['seconds'] / own['seconds']:.2f}" for other in (EXACT, peer))
            figures = markdown.milliseconds(own["seconds"]), *ratios
            costs = markdown.mebibytes(own["scratch_bytes"]), markdown.error(own["error"])
            lines.append([name + marks[name] if contender == peer else "", label, *figures, *costs])
    header = (
        "Workload",
        "Samples",
        "ms",
        "Over exact jaxlp",
        "Over the peer",
        "Scratch, MiB",
        "Error",
    )
    return markdown.table(header, lines, text_columns=2)


def _with_second_ratio(beside_each: Iterable[tuple[str, str]], machine: Machine) -> str:
    marks = _marks(machine)
    lines = []
    for start, other in beside_each:
        for name in (name for name in machine.rows if name.startswith(start)):
            row = machine.rows[name]
            peer, ratio = records.fastest_peer(row)
            time = markdown.milliseconds(row["contenders"]["jaxlp"]["seconds"])
            second = records.ratios(row).get(other)
            beside = [other, f"{second:.2f}"] if second else ["", ""]
            lines.append([name + marks[name], peer, beside[0], time, f"{ratio:.2f}", beside[1]])
    header = "Workload", "Fastest peer", "Beside", "jaxlp, ms", "Ratio", "Ratio to that"
    return markdown.table(header, lines, text_columns=3)


def _compiling(machine: Machine) -> str:
    marks = _marks(machine)
    lines = []
    for name in (name for name in machine.rows if name.startswith(MANY_TABLES)):
        peer, ratio = records.fastest_peer(machine.rows[name])
        ours = machine.rows[name]["contenders"]["jaxlp"]
        time, compiling = markdown.milliseconds(ours["seconds"]), f"{ours['compile_seconds']:.1f}"
        lines.append([name + marks[name], peer, time, f"{ratio:.2f}", compiling])
    header = "Workload", "Fastest peer", "jaxlp, ms", "Ratio", "jaxlp compiles in, s"
    return markdown.table(header, lines, text_columns=2)


def _sweep_times(row: Record) -> list[str]:
    peer, ratio = records.fastest_peer(row)
    time = markdown.milliseconds(row["contenders"]["jaxlp"]["seconds"])
    return [peer, time, f"{ratio:.2f}", raw.library_ratio(row, "Tokamax")]


def _sweep(machine: Machine) -> str:
    rows = machine.sweep_times()
    lines = []
    for tokens, sizes in machine.sweep_scratch().items():
        times = _sweep_times(rows[tokens]) if tokens in rows else ["not timed", "", "", ""]
        scratch = [markdown.mebibytes(sizes[name]) for name in IN_SCRATCH]
        lines.append([str(tokens), *times, *scratch])
    header = ["Tokens", "Fastest peer", "jaxlp, ms", "Ratio", "Ratio to Tokamax"]
    header += [f"{name}, MiB" for name in IN_SCRATCH]
    return markdown.table(header, lines, text_columns=2)


def _larger(published: Published) -> str:
    """The compiled cases in which plain JAX takes less scratch."""
    lines, versions = [], []
    for target, found in published.scratch.items():
        versions.append(f"The `{target}` cases were compiled with {raw.versions(found)}.")
        for name, sizes in found["cases"].items():
            if sizes["JAX"] < sizes["jaxlp"]:
                lines.append(
                    [name, target, *map(markdown.mebibytes, (sizes["jaxlp"], sizes["JAX"]))]
                )
    header = "Case", "Compiled for", "jaxlp, MiB", "Plain JAX, MiB"
    return markdown.table(header, lines, text_columns=2) + "\n\n" + "\n".join(versions)


_OF_ALL: dict[str, Callable[[Published], str]] = {"larger": _larger}
_OF_ONE: dict[str, Callable[[Machine], str]] = {
    "compiling": _compiling,
    "generating": functools.partial(_with_second_ratio, BESIDE.items()),
    "headlines": _headlines,
    "losses": _losses,
    "quantized": functools.partial(_with_second_ratio, QUANTIZED.items()),
    "sampled": _sampled,
    "summary": _summary,
    "sweep": _sweep,
    "tables": functools.partial(_with_second_ratio, TABLE_SETS),
}


def filled(page: str, published: Published) -> str:
    def fill(match: re.Match[str]) -> str:
        opening, part, file = match.groups()
        text = _OF_ONE[part](published.machines[file]) if file else _OF_ALL[part](published)
        return f"{opening}\n\n{text}\n\n<!-- end -->"

    return re.sub(r"(<!-- (\w+)(?: (\S+))? -->).*?<!-- end -->", fill, page, flags=re.DOTALL)
