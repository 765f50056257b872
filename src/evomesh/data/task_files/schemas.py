"""Tasks whose reply must fit a JSON Schema: where the schemas are, and whether the answers fit them."""

import json
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice
from typing import TYPE_CHECKING, Any

from evomesh.core.errors import Invalid, TooLarge, located
from evomesh.core.text import shorten, storable
from evomesh.core.validation import parse_json
from evomesh.data.task_files import columns
from evomesh.data.task_files.cells import as_answer, as_text, is_chat_reply, last_message, parse_literal
from evomesh.data.task_files.columns import Values, cell
from evomesh.data.task_files.layout import Layout, TaskFileOptions, is_within
from evomesh.data.task_files.task_set import JsonSchema, TaskRow
from evomesh.scorers import SCORERS, answers
from evomesh.scorers.fields import read_json

if TYPE_CHECKING:
    from evomesh.data.json_schemas import CheckedSchema

SCHEMA_FILE = "schema"  # the name of the file's flag, and of its part in an upload
MAX_SCHEMA_BYTES = 10**6
NO_SCHEMA_COLUMN = "none"

_SAMPLE_ROWS = 500
_KEYWORDS = {"type", "enum", "const", "properties", "items", "prefixItems", "$ref", "allOf", "anyOf", "oneOf"}


def read_schema_file(data: bytes) -> JsonSchema:
    if len(data) > MAX_SCHEMA_BYTES:
        raise TooLarge(f"the schema is over the limit of {MAX_SCHEMA_BYTES // 10**6} MB.")
    schema = _as_schema(storable(parse_json(data)))
    if _allows_anything(schema):
        raise Invalid("this is no JSON Schema: it has no keyword such as `type` or `properties`.")
    _checked(schema)
    return schema


def with_schema_column(layout: Layout, names: list[str], rows: list[Values], options: TaskFileOptions) -> Layout:
    """Unless the user names the column, it must describe the answers: many a `schema` describes a database."""
    if options.schema_column == NO_SCHEMA_COLUMN:
        return layout
    if options.schema_column and options.json_schema:
        raise Invalid("Give --schema or --schema-column, and not both.")
    if options.schema_column:
        found = [columns.named(names, options.schema_column, "--schema-column")]
    elif options.json_schema is None and options.scorer in (None, "json"):
        candidates = columns.candidates(layout.unused, columns.SCHEMA)
        found = [name for name in candidates if _describes_answers(name, layout, rows)]
    else:
        found = []
    name = found[0] if len(found) == 1 else columns.find(found, columns.SCHEMA, "--schema-column")
    return replace(layout, schema=name, unused=[other for other in layout.unused if not is_within(other, name)])


def add_schemas(
    rows: dict[str, TaskRow], records: dict[str, Values], column: str | None, options: TaskFileOptions
) -> list[str]:
    """Give each row its schema from `column`, and write its answer as sampling would. Returns notes."""
    built_in = SCORERS.get(options.scorer or "json")
    answer_is_reply = built_in is None or built_in.answer_is_reply
    checked: dict[str, CheckedSchema | None] = {}  # by the text of the row's cell
    without_schema = []
    for place, row in rows.items():
        value = cell(records[place], column)
        text = as_text(value)
        if column and text in ("", "{}"):
            without_schema.append(place)
            continue
        try:
            with located(place):
                if column:
                    row.json_schema = _as_schema(parse_literal(value))
                if text not in checked:
                    checked[text] = _checked(row.json_schema or options.json_schema or {})
                if row.answer is not None and answer_is_reply:
                    row.answer = _fitted(row.answer, checked[text])
        except Invalid as error:
            if options.schema_column or not column:
                raise
            advice = f"To train without the schemas in {column!r}, give --schema-column {NO_SCHEMA_COLUMN}."
            raise Invalid(f"{str(error).removesuffix('.')}. {advice}") from error

    if len(without_schema) == len(rows):
        raise Invalid(f"--schema-column: {column!r} is empty in every row.")
    notes = [f"Each reply must fit the JSON Schema in {column!r}." if column else "Each reply must fit the schema."]
    if without_schema:
        notes.append(
            f"Warning: rows without a schema are sampled freely: {len(without_schema):,}, such as {without_schema[0]}."
        )
    loose = [place for place, row in rows.items() if row.json_schema and _allows_anything(row.json_schema)]
    if loose:
        notes.append(
            "Warning: schemas that allow any JSON, since they have no keyword such as `type` or `properties`: "
            f"{len(loose):,}, such as {loose[0]}."
        )
    if None in checked.values():
        notes.append("Schemas are not checked here, which needs the `server` extra. An upload of tasks checks them.")
    return notes


def _unwrapped(value: Any) -> Any:
    """A schema may come as OpenAI's `response_format`, or as the `json_schema` inside that."""
    match value:
        case {"type": "json_schema", "json_schema": {"schema": schema}} | {"type": "json_schema", "schema": schema}:
            return schema
        case {"name": str(), "schema": schema} if "type" not in value:
            return schema
    return value


def _as_schema(value: Any) -> JsonSchema:
    schema = _unwrapped(value)
    if not isinstance(schema, dict):
        raise Invalid(f"the schema must be a JSON object, and not {shorten(as_text(schema), 60)!r}.")
    return schema


def _allows_anything(schema: JsonSchema) -> bool:
    """Unknown keywords are ignored, so an example of an answer is a valid schema."""
    return not schema.keys() & _KEYWORDS


def _checked(schema: JsonSchema) -> "CheckedSchema | None":
    """None in the base install. The coordinator reads an upload again, so a client need not check it."""
    if not find_spec("jsonschema"):
        return None
    from evomesh.data.json_schemas import CheckedSchema

    return CheckedSchema(schema)


def _describes_answers(name: str, layout: Layout, rows: list[Values]) -> bool:
    """Most rows decide, so that a row with a mistake is reported."""
    filled = (row for row in rows if cell(row, name))
    sample = list(islice(filled, _SAMPLE_ROWS))
    described = 0
    for row in sample:
        with suppress(Invalid, ValueError):
            described += _describes(_unwrapped(parse_literal(cell(row, name))), _json_answer(row, layout))
    return 2 * described > len(sample)


def _json_answer(row: Values, layout: Layout) -> Any:
    value = parse_literal(cell(row, layout.answer))
    if value in (None, "") or is_chat_reply(value):
        conversation = [value] if isinstance(value, dict) else value or cell(row, layout.question)
        value = last_message(conversation).get("content")
    return value if isinstance(value, list | dict) else read_json(as_answer(value) or "")


def _describes(schema: Any, answer: Any) -> bool:
    if not (isinstance(schema, dict) and isinstance(answer, list | dict)):
        return False
    properties = schema.get("properties")
    if isinstance(properties, dict) and properties:
        objects = [item for item in answers(answer) if isinstance(item, dict)]
        return any(properties.keys() & item.keys() for item in objects)
    return schema.get("type") in ("object", "array") or bool(schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"})


def _fitted(answer: Any, schema: "CheckedSchema | None") -> Any:
    """The answer as it is stored: an object, the JSON text of any other value, or a list of those."""
    if schema is None:
        return answer if _is_json(answer) else _stored(answer)
    if not _is_json(answer):
        if schema.problem(answer) is None:  # a bare label, for a schema of strings
            return _stored(answer)
        raise Invalid(f"the answer {shorten(repr(answer), 60)} is no JSON, and no text that fits the schema.")

    value = read_json(answer) if isinstance(answer, str) else answer
    problem = schema.problem(value)
    if problem is None:
        return _stored(schema.as_sampled(value))
    if isinstance(answer, str) and not isinstance(value, list | dict) and schema.problem(answer) is None:
        return _stored(answer)  # a label such as 7, for a schema of strings
    if isinstance(value, list) and value:  # as in any file, it may list the right answers
        with suppress(Invalid):
            alternatives = [_fitted(item, schema) for item in value if not isinstance(item, list)]
            if len(alternatives) == len(value):
                return alternatives if len(alternatives) > 1 else alternatives[0]
    raise Invalid(f"the answer does not fit the schema {problem}")


def _is_json(answer: Any) -> bool:
    if not isinstance(answer, str):
        return True
    try:
        read_json(answer)
    except ValueError:
        return False
    return True


def _stored(value: Any) -> Any:
    value = storable(value)
    return value if isinstance(value, dict) else json.dumps(value, ensure_ascii=False)
