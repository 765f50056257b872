"""Checking JSON Schemas, and values against them. It needs the extra `server`. Nothing is ever fetched."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import regex
from jsonschema import Draft3Validator, Draft202012Validator, FormatChecker, SchemaError, ValidationError, validators
from jsonschema.exceptions import best_match
from llguidance import LLMatcher
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from evomesh.chat.json_schemas import ENFORCED_FORMATS, for_sampling
from evomesh.core.errors import Invalid
from evomesh.core.text import shorten

_PATTERN_TIMEOUT_SECONDS = 1
# An answer that breaks an enforced format could never be sampled.
_FORMAT_CHECKER = FormatChecker(set(ENFORCED_FORMATS) & FormatChecker.checkers.keys())


class _Subschema(NamedTuple):
    keywords: Any  # an object, or true or false
    resolver: Any  # for the references in it. `referencing` does not export the class


class CheckedSchema:
    def __init__(self, schema: dict[str, Any]) -> None:
        """Raises Invalid unless the schema is valid, refers to nothing outside itself, and can be enforced."""
        if not isinstance(schema.get("$schema", ""), str):
            raise Invalid("the schema is not valid at $.$schema: it must be a text")
        with _schema_errors():
            self._dialect = validators.validator_for(schema, default=Draft202012Validator)
        if self._dialect is Draft3Validator:
            raise Invalid("the schema is of draft 3. Write it in draft 4 or a later one.")
        self._specification = specification_with(self._dialect.ID_OF(self._dialect.META_SCHEMA))
        # With `$schema`, a reference to the root would switch back to the library's own `pattern`.
        keywords = {key: value for key, value in schema.items() if key != "$schema"}
        registry: Registry[Any] = Registry()  # the library's default registry downloads what it lacks
        with _schema_errors():
            self._dialect.check_schema(schema, format_checker=None)
            resolver = registry.resolver_with_root(self._specification.create_resource(keywords))
            self._root = _Subschema(keywords, resolver)
            self._check_parts(self._root, seen=set())
            grammar = LLMatcher.grammar_from_json_schema(for_sampling(schema))
        has_failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
        if has_failed:
            raise Invalid(f"the schema can't be enforced while sampling: {shorten(messages[0].splitlines()[0], 200)}")
        validator_class = validators.extend(self._dialect, {"pattern": _match_pattern})
        self._validator = validator_class(keywords, registry=registry, format_checker=_FORMAT_CHECKER)

    def problem(self, value: Any) -> str | None:
        """Where and why the value does not fit. None if it fits."""
        with _schema_errors():
            error = best_match(self._validator.iter_errors(value))
        return _describe(error) if error else None

    def as_sampled(self, value: Any) -> Any:
        """A value that fits, as sampling writes it: with its keys in the schema's order, and 2 for an integer 2.0."""
        with _schema_errors():
            return self._rewrite(value, [self._root])

    def _check_parts(self, schema: _Subschema, seen: set[int]) -> None:
        """Validation finds a bad reference or pattern only if a value leads to it."""
        keywords = schema.keywords
        if not isinstance(keywords, dict) or id(keywords) in seen:
            return
        seen.add(id(keywords))
        if "pattern" in keywords:
            regex.compile(keywords["pattern"])
        for part in self._specification.subresources_of(keywords):
            self._check_parts(self._within(schema, part), seen)
        for keyword in ("$ref", "$dynamicRef"):
            if keyword not in keywords:
                continue
            target = _follow(schema, keywords[keyword])
            if id(target.keywords) not in seen:  # it may lie under an unknown keyword, which nothing has checked
                self._dialect.check_schema(target.keywords, format_checker=None)
                self._check_parts(target, seen)

    def _rewrite(self, value: Any, schemas: list[_Subschema]) -> Any:
        rules = [rule for schema in schemas for rule in self._rules(value, schema)]
        for rule in rules:
            if "const" in rule.keywords:
                return rule.keywords["const"]
            for member in rule.keywords.get("enum", ()):
                if member == value and self._fits(value, self._within(rule, {"enum": [member]})):
                    return member
            types = rule.keywords.get("type", ())  # a name, or a list of names
            if isinstance(value, float) and "integer" in types and "number" not in types:
                return int(value)
        if isinstance(value, list):
            return [self._rewrite(item, self._of_item(index, rules)) for index, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        declared = [key for rule in rules for key in rule.keywords.get("properties", ())]
        required = [key for rule in rules for key in rule.keywords.get("required", ())]
        keys = [key for key in dict.fromkeys([*declared, *required, *value]) if key in value]
        return {key: self._rewrite(value[key], self._of_property(key, rules)) for key in keys}

    def _rules(self, value: Any, schema: _Subschema) -> Iterator[_Subschema]:
        """The schema and its parts that apply to the value, in the order in which llguidance merges `properties`."""
        if not isinstance(schema.keywords, dict):
            return
        # Its own properties take the place of the first keyword about them.
        own = next((key for key in schema.keywords if key in ("properties", "additionalProperties")), None)
        for keyword, argument in schema.keywords.items():
            if keyword == "$ref":
                yield from self._rules(value, _follow(schema, argument))
            elif keyword in ("allOf", "anyOf", "oneOf"):
                branches = [self._within(schema, branch) for branch in argument]
                if keyword != "allOf":
                    branches = [branch for branch in branches if self._fits(value, branch)][:1]
                for branch in branches:
                    yield from self._rules(value, branch)
            elif keyword == own:
                yield schema
        if own is None:
            yield schema

    def _fits(self, value: Any, schema: _Subschema) -> bool:
        return not any(self._validator.descend(value, schema.keywords, resolver=schema.resolver))

    def _of_property(self, key: str, rules: list[_Subschema]) -> list[_Subschema]:
        schemas = []
        for rule in rules:
            patterns = rule.keywords.get("patternProperties", {})
            parts = [part for pattern, part in patterns.items() if re.search(pattern, key)]
            if key in rule.keywords.get("properties", ()):
                parts.insert(0, rule.keywords["properties"][key])
            for part in parts or [rule.keywords.get("additionalProperties", True)]:
                schemas.append(self._within(rule, part))
        return schemas

    def _of_item(self, index: int, rules: list[_Subschema]) -> list[_Subschema]:
        schemas = []
        for rule in rules:
            first_items = rule.keywords.get("prefixItems", [])
            other_items = rule.keywords.get("items", True)
            if isinstance(other_items, list):  # as drafts before 2020 write it
                first_items = other_items
                other_items = rule.keywords.get("additionalItems", True)
            schemas.append(self._within(rule, first_items[index] if index < len(first_items) else other_items))
        return schemas

    def _within(self, outer: _Subschema, keywords: Any) -> _Subschema:
        if not isinstance(keywords, dict):
            return _Subschema(keywords, outer.resolver)
        return _Subschema(keywords, outer.resolver.in_subresource(self._specification.create_resource(keywords)))


def _follow(schema: _Subschema, reference: Any) -> _Subschema:
    try:
        target = schema.resolver.lookup(str(reference))
    except (Unresolvable, ValueError, TypeError) as error:
        raise Invalid(
            f"the schema refers to {shorten(str(reference), 100)!r}, which is not in it. "
            "Nothing is fetched, so put that part under $defs."
        ) from error
    return _Subschema(target.contents, target.resolver)


def _match_pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    """In place of the library's, whose `re` has no time limit and no \\p{L}."""
    if isinstance(value, str) and not regex.search(pattern, value, timeout=_PATTERN_TIMEOUT_SECONDS):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _describe(error: ValidationError | SchemaError) -> str:
    # The message starts with the value, which may be long enough to hide the reason.
    value = repr(error.instance)
    message = error.message.replace(value, shorten(value, 60), 1)
    return f"at {shorten(error.json_path, 100)}: {shorten(message, 200)}"


@contextmanager
def _schema_errors() -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        cause = error.context[0] if error.context else error  # for a wrong `type`, it lists the right ones
        raise Invalid(f"the schema is not valid {_describe(cause)}") from error
    except (re.error, regex.error) as error:
        raise Invalid(f"a pattern of the schema is no regular expression: {error}") from error
    except TimeoutError as error:
        raise Invalid(f"a pattern of the schema took over {_PATTERN_TIMEOUT_SECONDS} s on the answer") from error
    except (Unresolvable, ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        # What a metaschema lets through, such as an $id that is no URI, or another draft's keyword.
        raise Invalid(f"the schema can't be applied: {shorten(str(error), 200)}") from error
    except BaseException as error:
        # Inside the library's Rust code, a RecursionError becomes a panic, whose class can't be imported.
        if not (isinstance(error, RecursionError) or type(error).__name__ == "PanicException"):
            raise
        raise Invalid("the schema refers to itself without end, or it or the answer is nested too deeply") from error
