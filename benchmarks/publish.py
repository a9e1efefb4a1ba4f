"""A device's results as a page of docs/: a table, a chart, and the figures that they were made from."""

import json
import math
import re
from dataclasses import asdict
from html import escape
from importlib.metadata import version
from pathlib import Path

from benchmarks.result import Result

_LABELS, _PLOT, _ROW = 640, 400, 22


def publish(folder: Path, device: str, suites: dict[str, list[Result]]) -> Path:
    """Replaces these suites' rows, and keeps the device's others."""
    folder.mkdir(parents=True, exist_ok=True)
    name = re.sub(r"[^a-z0-9]+", "-", device.lower()).strip("-")
    record = folder / f"{name}.json"
    saved = json.loads(record.read_text()) if record.exists() else {}
    saved |= {suite: [asdict(result) for result in results] for suite, results in suites.items()}
    record.write_text(json.dumps(saved, indent=1) + "\n")
    results = [Result(**fields) for suite in saved.values() for fields in suite]
    (folder / f"{name}.svg").write_text(chart(results))
    libraries = ", ".join(f"{library} {version(library)}" for library in ("mlx", "mlx-lm", "mlx-vlm"))
    lines = [
        f"# Results on {device}",
        "",
        f"Written by `python -m benchmarks`, with {libraries}.",
        "[Benchmarks](../benchmarks.md) gives the methods. Gain is the peer's cost over ours, both from one run.",
        "",
        "| what | ours | peer | peer's | gain |",
        "|---|--:|---|--:|--:|",
        *(
            f"| {r.what} | {r.ours:.3g} {r.unit} | {r.peer_name} | {r.peer:.3g} {r.unit} | {r.gain:.2f}x |"
            for r in results
        ),
        "",
        f"![The gains as bars]({name}.svg)",
    ]
    page = folder / f"{name}.md"
    page.write_text("\n".join(lines) + "\n")
    return page


def chart(results: list[Result]) -> str:
    """Bars from 1x on a logarithmic axis."""
    powers = [math.log2(result.gain) for result in results]
    low, high = math.floor(min(*powers, 0)), math.ceil(max(*powers, 1))
    height = _ROW * (len(results) + 2)

    def x(power: float) -> float:
        return round(_LABELS + _PLOT * (power - low) / (high - low), 1)

    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for power in range(low, high + 1):
        parts.append(f'<path d="M{x(power)} {_ROW}V{height - 12}" stroke="{"#ddd" if power else "#555"}"/>')
        parts.append(f'<text x="{x(power)}" y="15" text-anchor="middle">{2.0**power:g}x</text>')
    for row, (result, power) in enumerate(zip(results, powers, strict=True)):
        y, (left, right) = _ROW * (row + 1) + 6, sorted([x(0), x(power)])
        label = escape(f"{result.what} (against {result.peer_name})")
        colour = "#2a6fb0" if power >= 0 else "#c8552d"
        parts.append(f'<text x="{_LABELS - 8}" y="{y + 11}" text-anchor="end">{label}</text>')
        parts.append(f'<rect x="{left}" y="{y}" width="{right - left:.1f}" height="14" fill="{colour}"/>')
        parts.append(f'<text x="{right + 5}" y="{y + 11}">{result.gain:.2f}x</text>')
    size = f'width="{_LABELS + _PLOT + 60}" height="{height}"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">', *parts, "</svg>\n"]
    )
