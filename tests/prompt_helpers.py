"""Small checkpoints, photos and servers for the tests of prompts."""

import json
import threading
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from PIL import Image
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from pipeline.config import Config
from pipeline.job import Job
from pipeline.models.checkpoint import Checkpoint
from pipeline.records import Row
from pipeline.stages.preprocess import Preprocess

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</s>{% endfor %}{{ '<turn>assistant\n' }}"
)

checkpoint = cache(Checkpoint.open)


def make_job(model, **options):
    """Options are named like `prompt__chat`."""
    config = Config()
    config.model.path = str(model)
    for name, value in options.items():
        group, key = name.split("__")
        setattr(getattr(config, group), key, value)
    job = Job(config)
    job.checkpoint = checkpoint(str(model))
    return job


def as_rows(inputs):
    return (Row(line, Path("rows.jsonl"), line, fields) for line, fields in enumerate(inputs, 1))


def prepare(model, *inputs, **options):
    return list(Preprocess()(as_rows(inputs), make_job(model, **options)))


def prompt_of(model, fields, **options):
    (row,) = prepare(model, fields, **options)
    assert row.error is None, row.error
    return row.prompt


def error_of(model, fields, **options):
    (row,) = prepare(model, fields, **options)
    assert row.prompt is None
    assert "\n" not in row.error.message
    return row.error


def write_json(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def tiny_checkpoint(folder, template=TEMPLATE, special=(), plain=("<turn>",), config=None, **tokenizer_config):
    """A token for each byte, and <s> before every text. `plain` tokens are added, but not as special."""
    folder.mkdir(exist_ok=True)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", *special])
    tokenizer.add_tokens([AddedToken(token, normalized=True) for token in plain])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    tokenizer.enable_truncation(8)  # As left behind by training; no prompt may be cut by it.
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"}
    write_json(
        folder,
        config={"model_type": "llama", "vocab_size": 320, "max_position_embeddings": 4096} | (config or {}),
        tokenizer_config=settings | {"chat_template": template} | tokenizer_config,
    )
    (folder / "model.safetensors").write_bytes(b"weights")
    return folder


def photo(path, width=96, height=64, seed=0):
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)).save(path)
    return str(path)


@contextmanager
def serve(answer):
    """A loopback server. `answer(path)` gives (status, headers, body); an iterator body is streamed."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self.path)
            self.send_response(status)
            whole = isinstance(body, bytes)
            for name, value in (headers | ({"Content-Length": len(body)} if whole else {})).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                for piece in [body] if whole else body:
                    self.wfile.write(piece)

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *args: None  # Clients hang up on purpose.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
