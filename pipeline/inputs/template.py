"""The user's prompt template, which turns a row's fields into its prompt."""

import json
import os
import re
from functools import partial
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, UndefinedError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pipeline.errors import JobError, RowError
from pipeline.inputs.jsonl import read_text


class Template:
    def __init__(self, text: str) -> None:
        self.text = text
        environment = ImmutableSandboxedEnvironment(
            undefined=StrictUndefined, finalize=_refuse_null, keep_trailing_newline=True
        )
        # Jinja's own `tojson` is made for HTML: it sorts keys and escapes quotes and accents.
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        try:
            self._template = environment.from_string(text)
        except TemplateSyntaxError as error:
            raise JobError(f"the prompt template has an error on line {error.lineno}: {error.message}") from error
        self._uses_fields = bool(meta.find_undeclared_variables(environment.parse(text)))

    def check_braces(self, fields: dict[str, Any]) -> None:
        """Raise JobError for a template in the style of `str.format`, which would give every row the same prompt."""
        for name in () if self._uses_fields else re.findall(r"\{\s*(\w+)\s*\}", self.text):
            if name in fields:
                raise JobError(f"the prompt template uses no field; write {{{{ {name} }}}} in place of {{{name}}}")

    def render(self, fields: dict[str, Any]) -> str:
        try:
            return self._template.render({"row": fields, **fields})
        except UndefinedError as error:
            message = f"the prompt template needs a field that the row lacks: {error}"
            raise RowError("missing_field", message) from error
        except RowError:
            raise
        except Exception as error:  # A template is a small program, and can fail as one does.
            raise RowError("template_error", f"the prompt template failed: {error}") from error


def read_template(text: str | None, file: str | None) -> Template | None:
    if file is None:
        if text is not None and os.path.isfile(os.path.expanduser(text)):
            raise JobError(f"prompt.template is the name of a file; write prompt.file={text}")
        return None if text is None else Template(text)
    if text is not None:
        raise JobError("give prompt.template or prompt.file, not both")
    # Editors end a file with a newline that its author does not mean as part of the prompt.
    return Template(read_text("prompt.file", file).removesuffix("\n"))


def _refuse_null(value: Any) -> Any:
    """Jinja would put the word "None" in the prompt."""
    if value is None:
        message = "the prompt template prints a field that is null; {{ field or '' }} would allow that"
        raise RowError("template_error", message)
    return value
