"""From a row in any of the input forms to the one Request that the later stages know."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_64_intdigest

from pipeline.errors import RowError
from pipeline.inputs.messages import given, parse_messages
from pipeline.inputs.openai_batch import parse_batch_line
from pipeline.records import Request, Row

if TYPE_CHECKING:
    from pipeline.job import Job

Turns = list[dict[str, Any]]


def parse_request(row: Row, job: Job) -> Request:
    """Raises RowError. It opens no image and changes nothing, so any thread may call it."""
    if row.batch:
        if job.template is not None:
            raise RowError("unsupported", "a prompt template does not apply to an OpenAI Batch line")
        messages, options = parse_batch_line(row.input)
        turns, images = _chat(messages, job)
    else:
        fields = given(row.input)
        turns, images = _plain(row, fields, job)
        if not isinstance(fields.setdefault("sampling", {}), dict):
            raise RowError("invalid_sampling", "sampling must be an object of options")
        options = given(fields["sampling"])

    system = job.config.prompt.system
    if system is not None and all(turn["role"] != "system" for turn in turns):
        turns.insert(0, {"role": "system", "content": system})
    try:
        sampling = job.sampling.updated(options) if options else job.sampling
    except ValueError as error:
        raise RowError("invalid_sampling", str(error)) from error
    if options.get("schema", ...) is None:  # A Batch line that asks for plain text.
        sampling = replace(sampling, schema=None)
    origin = f"{sampling.seed}" if "seed" in options else f"{sampling.seed}:{row.id}"
    seed = xxh3_64_intdigest(origin.encode(errors="replace"))
    return Request(turns, [_address(image, row) for image in images], sampling, seed)


def image_files(row: Row) -> list[str]:
    """The local files that a row shows the model, found without rendering its prompt."""
    body = row.input.get("body") if row.batch else row.input
    try:
        images = _own_images(row.input)
    except RowError:
        return []  # Such a row fails, so nothing is kept that could go stale.
    messages = body.get("messages") if isinstance(body, dict) else None
    for message in messages if isinstance(messages, list) else []:
        match message:
            case {"content": list(parts)}:
                for part in parts:
                    match part:
                        case {"image_url": str(url) | {"url": str(url)}}:
                            images.append(url)
    return [_address(image, row) for image in images if not _is_url(image)]


def _plain(row: Row, fields: dict[str, Any], job: Job) -> tuple[Turns, list[str]]:
    images = _own_images(fields)
    if job.template is not None:
        prompt = job.template.render(row.input | row.fields)
    elif "messages" in fields:
        if "prompt" in fields:
            raise RowError("invalid_row", "the row has both prompt and messages; keep one")
        return _chat_with(images, fields["messages"], job)
    elif "prompt" in fields:
        prompt = fields["prompt"]
    else:
        names = ", ".join(fields) or "none"
        message = f"the row has no prompt or messages, and no prompt.template is set (its fields: {names:.200})"
        raise RowError("no_prompt", message)

    if not isinstance(prompt, str):
        raise RowError("invalid_row", f"prompt must be a string, not {prompt!r:.40}")
    if not images and not (prompt.strip() if job.config.prompt.chat else prompt):
        raise RowError("invalid_row", "the prompt is empty")
    return [{"role": "user", "content": _after_images(len(images), prompt)}], images


def _chat(messages: Any, job: Job) -> tuple[Turns, list[str]]:
    if not job.config.prompt.chat:
        raise RowError("unsupported", "messages need a chat template, which prompt.chat=false turns off")
    return parse_messages(messages, job.config.images.max_side)


def _chat_with(images: list[str], messages: Any, job: Job) -> tuple[Turns, list[str]]:
    """Images beside `messages` go to the user's turn, where there is no doubt which that is."""
    turns, parts = _chat(messages, job)
    if not images:
        return turns, parts
    asked = [turn for turn in turns if turn["role"] == "user"]
    if parts or len(asked) != 1:
        raise RowError("invalid_row", "it is unclear which turn the images belong to; use image_url parts")
    asked[0]["content"] = _after_images(len(images), asked[0]["content"])
    return turns, images


def _after_images(count: int, content: str | list[dict[str, str]]) -> str | list[dict[str, str]]:
    if not count:
        return content
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [{"type": "image"} for _ in range(count)] + parts


def _own_images(fields: dict[str, Any]) -> list[str]:
    images = []
    for name in ("image", "images"):
        value = fields.get(name)
        if value is None:
            continue
        for image in value if isinstance(value, list) else [value]:
            if not isinstance(image, str) or not image.strip():
                raise RowError("invalid_row", f"{name} must hold a path, data URI or URL, not {image!r:.40}")
            images.append(image)
    return images


def _is_url(image: str) -> bool:
    return image[:8].lower().startswith(("data:", "http://", "https://"))


def _address(image: str, row: Row) -> str:
    if _is_url(image):
        return image
    base = row.source if row.source.is_dir() else row.source.parent
    return os.path.join(base.absolute(), image)
