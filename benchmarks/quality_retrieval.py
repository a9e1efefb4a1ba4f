"""Recall of facts planted in a long document, through the whole job.

Every fact lies in an earlier prefill chunk than the question, which sees it only in coded pages.
`python -m benchmarks.quality_retrieval` records each setting's score and rewrites its table in docs/codecs.md.
"""

import argparse
import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

import pipeline
from benchmarks import quality_report
from benchmarks.quality import MODELS, hub_id
from benchmarks.quality_report import Key
from benchmarks.result import Result
from pipeline.kv.layout import CHUNK, RING
from pipeline.models.checkpoint import Checkpoint

MODEL = MODELS[0]
SETTINGS = (("full", 16), ("turboquant", 4), ("turboquant", 3.5), ("turboquant", 3), ("turboquant", 2))
FILLERS = ("specialnames", "compound")
"""Pages of Python's manual. Each makes one document."""
PLACES = (
    *("lighthouse", "bakery", "greenhouse", "library", "stable", "windmill"),
    *("harbour", "museum", "orchard", "chapel", "theatre", "hospital"),
)
FILLER_TOKENS, LAST_FACT = 4400, 3700


def questions(model: str) -> Iterator[dict[str, str]]:
    """Rows whose `prompt` ends in the start of a fact, and whose `code` completes it."""
    tokenizer, draws = Checkpoint.open(hub_id(model)).tokenizer, random.Random(0)
    for page in FILLERS:
        filler = tokenizer.decode(tokenizer.encode(topics[page][:24_000])[:FILLER_TOKENS])
        codes = {place: str(draws.randrange(10_000, 100_000)) for place in draws.sample(PLACES, len(PLACES))}
        paragraphs = filler.split("\n\n")
        reach = tokenizer.decode(tokenizer.encode(filler)[:LAST_FACT]).count("\n\n")
        for index, (place, code) in enumerate(codes.items(), 1):
            paragraphs[reach * index // len(codes) - 1] += f"\n\nThe secret code of the {place} is {code}."
        document = "\n\n".join(paragraphs)
        facts_end = max(document.index(code) + len(code) for code in codes.values())
        assert len(tokenizer.encode(document[:facts_end])) + RING < 2 * CHUNK < len(tokenizer.encode(document))
        for place, code in codes.items():
            yield {"prompt": f"{document}\n\nAs stated above:\n\nThe secret code of the {place} is", "code": code}


def measure(model: str, codec: str, bits: float) -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        rows, output = Path(folder) / "rows.jsonl", Path(folder) / "run"
        rows.write_text("".join(json.dumps(row) + "\n" for row in questions(model)), encoding="utf-8")
        cache = [f"cache={codec}", *[f"cache.bits={bits}"] * (codec != "full")]
        job = [f"input={rows}", f"output={output}", f"model.path={hub_id(model)}", "prompt.chat=false"]
        summary = pipeline.run([*job, *cache, "sampling.max_tokens=8"])
        results = [json.loads(line) for line in (output / "results.jsonl").read_bytes().splitlines()]
    missed = [at for at, line in enumerate(results) if re.findall(r"\d+", line["text"])[:1] != [line["input"]["code"]]]
    return {
        "found": len(results) - len(missed),
        "asked": summary["rows"]["total"],
        "missed": missed,
        "least_tokens": min(line["usage"]["prompt_tokens"] for line in results),
    }


def run() -> Iterator[Result]:
    ours, full = measure(MODEL, "turboquant", 3.5), measure(MODEL, "full", 16)
    asked = f"questions for each fact found, {MODEL}, 3.5 bits"
    yield Result(
        f"Retrieval, {asked}", "questions", *(it["asked"] / it["found"] for it in (ours, full)), "our cache=full"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default=MODEL)
    parser.add_argument("--again", action="store_true", help="measure the settings even if they are on record")
    options = parser.parse_args()
    for codec, bits in SETTINGS:
        key = Key("retrieval", options.model, codec, bits)
        if options.again or key not in quality_report.recorded():
            quality_report.record(key, measure(options.model, codec, bits))
    quality_report.write_docs()


if __name__ == "__main__":
    main()
