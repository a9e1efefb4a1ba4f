"""A config folder as a user would write one, and a graph of three generations for the tiny model."""

import json
import textwrap

from engine_support import words
from shell_support import read_jsonl

GENERATE = "pipeline.stages.generate.Generate"
LOAD, WRITE = ({"_target_": f"pipeline.stages.{name.lower()}.{name}"} for name in ("Load", "Write"))


def generate(template, **sampling):
    sampling = {"max_tokens": 6, "ignore_eos": True} | sampling
    return {"_target_": GENERATE, "prompt": {"template": template}, "sampling": sampling}


CHAIN = {
    "one": generate("{{ topic }}", temperature=1.0),
    "two": generate("{{ topic }}{{ one }}", max_tokens=9, temperature=1.0),
    "keep": {"_target_": "pipeline.stages.keep.Keep", "when": "number % 4"},
    "three": generate("{{ two }}{{ one }}", max_tokens=4),
}


def save_graph(folder, stages, name="mine"):
    """JSON is YAML."""
    (folder / "stages").mkdir(parents=True, exist_ok=True)
    (folder / f"stages/{name}.yaml").write_text(json.dumps({"load": LOAD, **stages, "write": WRITE}))


def save_module(folder, name, source):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.py").write_text(textwrap.dedent(source).lstrip())


def save_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def topics(count, length=5):
    return [{"id": number, "number": number, "topic": words(length + number % 7, number)} for number in range(count)]


def lines(output, name="results"):
    path = output / f"{name}.jsonl"
    return read_jsonl(path) if path.exists() else []
