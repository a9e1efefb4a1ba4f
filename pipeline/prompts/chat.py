"""A model's chat template, compiled once."""

from typing import Any

from jinja2 import TemplateError

from pipeline.errors import JobError, RowError, one_line
from pipeline.models.checkpoint import Checkpoint
from pipeline.prompts.thinking import skip_thought


class ChatTemplate:
    """Gives the text of `apply_chat_template`, without its set-up on every call."""

    def __init__(self, checkpoint: Checkpoint, thinking: bool | None) -> None:
        name, source = checkpoint.name, checkpoint.chat_template
        if not source:
            raise JobError(f"{name} has no chat template; prompt.chat=false sends it the text as it is")
        self._marks = checkpoint.thinking_marks
        self._variables = checkpoint.tokenizer.special_tokens_map | {
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
        }
        if thinking is not None:
            if "enable_thinking" not in source and thinking != (checkpoint.thinking_marks is not None):
                raise JobError(f"prompt.thinking: the chat template of {name} has no switch for thinking")
            self._variables["enable_thinking"] = thinking

        # transformers' own sandbox, with the filters and functions that templates are written for.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        try:
            self._template = _compile_jinja_template(source)
        except TemplateError as error:
            raise JobError(f"the chat template of {name} is broken: {one_line(error)}") from error
        self._variables = dict(self._template.globals) | self._variables

    def render(self, messages: list[dict[str, Any]], may_think: bool = True) -> str:
        """The conversation up to where the model's answer starts. Raises RowError."""
        if may_think or self._marks is None:
            return self._render({"messages": messages})
        return skip_thought(self._render({"messages": messages, "enable_thinking": False}), self._marks)

    def _render(self, variables: dict[str, Any]) -> str:
        # `Template.render` merges the globals anew for each call, which costs as much as a short template.
        context = self._template.new_context(self._variables | variables, shared=True)
        try:
            return "".join(self._template.root_render_func(context))
        except Exception as error:  # A template can raise whatever Python can.
            message = f"the model's chat template refuses this row: {one_line(error)}"
            raise RowError("chat_template", message) from error
