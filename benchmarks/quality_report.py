"""The record of the quality benchmarks, and the tables and chart of docs/codecs.md that are written from it."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from benchmarks.quality_steps import PEER_AFFINE, PEER_TURBOQUANT

RECORD = Path(__file__).with_name("quality.json")
PAGE = Path(__file__).parent.parent / "docs" / "codecs.md"
LINES = {
    "turboquant": ("#0072b2", "o-"),
    "split": ("#009e73", "s-"),
    "polar": ("#cc79a7", "D-"),
    "prod": ("#e69f00", "^-"),
    "affine": ("#d55e00", "v-"),
    PEER_TURBOQUANT: ("#333333", "o--"),
    PEER_AFFINE: ("#888888", "v--"),
}
"""Every codec that is measured, in the order of the table, with its colour and style in the chart."""


class Key(NamedTuple):
    benchmark: str
    model: str
    codec: str
    bits: float


Figures = dict[Key, dict[str, Any]]


def recorded() -> Figures:
    entries = json.loads(RECORD.read_text(encoding="utf-8")) if RECORD.exists() else []
    return {Key(*(entry.pop(field) for field in Key._fields)): entry for entry in entries}


def record(key: Key, figures: dict[str, Any]) -> None:
    print(*key, figures, flush=True)
    entries = [known._asdict() | entry for known, entry in sorted((recorded() | {key: figures}).items())]
    RECORD.write_text("[\n" + ",\n".join(map(json.dumps, entries)) + "\n]\n", encoding="utf-8")


def write_docs() -> None:
    """Replace the chart, and what stands between each benchmark's two marks in the page."""
    page, found = PAGE.read_text(encoding="utf-8"), recorded()
    fidelity = {key: found.pop(key) for key in list(found) if key.benchmark == "fidelity"}
    for name, table in (("fidelity", _fidelity_table(fidelity)), ("retrieval", _retrieval_table(found))):
        page = re.sub(f"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", f"\n{table}\n", page, count=1)
    PAGE.write_text(page, encoding="utf-8")
    _draw(fidelity, PAGE.with_suffix(".svg"))


def _models(found: Figures) -> list[str]:
    return sorted({key.model for key in found})


def _fidelity_table(found: Figures) -> str:
    models, rows = _models(found), []
    for bits, codec in product(sorted({key.bits for key in found}), LINES):
        entries = [found.get(Key("fidelity", model, codec, bits)) for model in models]
        if any(entries):
            # The models have heads of one size, and so one cost in bits.
            (true_bits,) = {entry["true_bits"] for entry in entries if entry}
            row = [f"{bits:g}", _name(codec), f"{true_bits:.2f}", f"{true_bits / 16:.3f}"]
            for entry in entries:
                row += [_two_digits(mean(entry["kl"])), f"{mean(entry['top1']):.1%}"] if entry else ["", ""]
            rows.append(row)
    measures = [f"{measure}, {_size(model)}" for model in models for measure in ("KL", "top-1")]
    return _table(["bits", "cache", "true bits", "of 16-bit", *measures], rows)


def _retrieval_table(found: Figures) -> str:
    columns, rows = sorted({(key.model, key.benchmark) for key in found}), []
    for bits, codec in sorted({(key.bits, key.codec) for key in found}, reverse=True):
        entries = [found.get(Key(benchmark, model, codec, bits)) for model, benchmark in columns]
        scores = [f"{entry['found']} of {entry['asked']}" if entry else "" for entry in entries]
        rows.append([_name(codec) + f", {bits:g} bits" * (codec != "full"), *scores])
    return _table(["cache", *(f"{benchmark}, {_size(model)}" for model, benchmark in columns)], rows)


def _size(model: str) -> str:
    return model.rpartition("-")[2]


def _name(codec: str) -> str:
    return codec if codec in (PEER_TURBOQUANT, PEER_AFFINE) else f"`{codec}`"


def _two_digits(number: float) -> str:
    return f"{number:.{max(0, 1 - math.floor(math.log10(number)))}f}"


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows))


def _draw(found: Figures, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    models = _models(found)
    figure = Figure(figsize=(9, 7), layout="constrained")
    panels = figure.subplots(2, len(models), sharex=True, sharey="row", squeeze=False, height_ratios=(3, 2))
    for model, (above, below) in zip(models, panels.T, strict=True):
        for order, (codec, (colour, style)) in enumerate(LINES.items()):
            entries = [entry for key, entry in sorted(found.items()) if (key.model, key.codec) == (model, codec)]
            bits = [entry["true_bits"] for entry in entries]
            look = {"color": colour, "markersize": 4, "linewidth": 1.2 if order else 2.4, "zorder": 20 - order}
            above.semilogy(bits, [mean(entry["kl"]) for entry in entries], style, label=codec, **look)
            below.plot(bits, [100 * mean(entry["top1"]) for entry in entries], style, **look)
        above.set_title(model)
        below.set_xlabel("true bits for each value")
    for panel in panels.flat:
        panel.grid(color="#e4e4e4")
    panels[0, 0].set_ylabel("KL divergence, nats (lower is better)")
    panels[1, 0].set_ylabel("top-1 agreement, %")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=len(LINES), fontsize=9)
    # The same figures give the same file, and text stays text.
    with matplotlib.rc_context({"svg.hashsalt": "codecs", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
