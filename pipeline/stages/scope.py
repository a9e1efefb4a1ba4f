"""The names that a later prompt or a filter can use, beside the row's own fields."""

from typing import Any

from pipeline.folder.lines import parsed_json
from pipeline.records import CUT_SHORT_FIELD, Answer, Row


def answers_so_far(row: Row, answer: Answer) -> dict[str, Any]:
    """The answer's fields, and the answer itself under the name of its stage: its text or, with a schema, its value."""
    has_schema = row.request is not None and row.request.sampling.schema is not None
    fields = dict(answer.fields)
    fields[answer.stage] = parsed_json(answer).get("json") if has_schema else answer.text
    if answer.finish_reason == "length":
        fields[CUT_SHORT_FIELD] = [*fields.get(CUT_SHORT_FIELD, ()), answer.stage]
    return fields
