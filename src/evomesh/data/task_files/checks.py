"""Signs that tasks are not what their owner meant, though every row could be read."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice

from evomesh.core.errors import Invalid
from evomesh.core.hashing import digest
from evomesh.data.task_files.cells import as_text
from evomesh.data.task_files.columns import Values, cell, listed
from evomesh.data.task_files.layout import Layout
from evomesh.data.task_files.tables import key
from evomesh.data.task_files.task_set import TaskRow

_SAMPLE = 500
_MOST_WARNINGS = 3
_WORDS_IN_A_SENTENCE = 5
_NO_PART_OF_A_QUESTION = re.compile(
    "answer|solution|rationale|expla|reason|thought|cot$|output|response|completion|predict|reject|chosen|"
    "target|reference|equation|formula|distractor|note|comment|source|canary|id$|idx$|index$"
)

_START_OF_TEXT = r"\s*(?:<s>|<bos>|<\|begin_of_text\|>|<\|startoftext\|>|<\uff5cbegin\u2581of\u2581sentence\uff5c>)?\s*"
# For each family of chat templates, how its first turn opens, and how it hands over to the model.
_TEMPLATES = [
    re.compile(rf"{_START_OF_TEXT}({opens}).*?({hands_over})", re.DOTALL)
    for opens, hands_over in (
        (r"<\|im_start\|>(?=(?:system|user)(?:\n|<\|im_sep))", r"<\|im_end\|>(?=\s*(?:<\|im_start\|>|\Z))"),
        (r"<\|start_header_id\|>(?=(?:system|user)<)", r"<\|eot_id\|>(?=\s*(?:<\|start_header_id\|>|\Z))"),
        (r"<start_of_turn>(?=user\n)", r"<end_of_turn>(?=\s*(?:<start_of_turn>|\Z))"),
        (r"\[INST\]|\[SYSTEM_PROMPT\]", r"\[/INST\](?=\s*\Z)"),
        (r"<\|(?:system|user)\|>", r"<\|assistant\|>(?=\n|\s*\Z)"),
        (r"<\uff5cUser\uff5c>", r"<\uff5cAssistant\uff5c>(?=\s*(?:<think>|\Z))"),
        (r"<\|start\|>(?=(?:system|developer|user)<)", r"<\|end\|>(?=<\|start\|>)"),
    )
]


def refuse_templated(row: TaskRow) -> None:
    """Only a text that is laid out as turns. One that mentions a marker is a question like any other."""
    for message in row.messages:
        for template in _TEMPLATES:
            found = template.match(message["content"])
            if found:
                raise Invalid(
                    f"the prompt is in a chat template already ({found[1]} … {found[2]}), and the model's own "
                    "would be put around it. Give the plain question, or chat messages, without these markers."
                )


def check_unused_columns(rows: dict[str, TaskRow], found: dict[str, Values], layout: Layout) -> list[str]:
    """Refuse if a column that is left out seems to be what tells tasks apart, and warn if it only might be."""
    if not layout.unused:
        return []
    places_of: dict[str, list[str]] = defaultdict(list)
    for place, row in rows.items():
        places_of[digest(row.prompt)].append(place)
    answers_of = {prompt: {repr(rows[place].answer) for place in places} for prompt, places in places_of.items()}
    disputed = [places_of[prompt] for prompt, answers in answers_of.items() if len(answers) > 1]

    candidates = [name for name in layout.unused if not _NO_PART_OF_A_QUESTION.search(key(name))]
    prose = [name for name in candidates if _is_prose(name, layout, rows, found)]
    telling: dict[str, str] = {}  # columns that differ where one prompt has different answers, with an example
    for first, *others in disputed:
        other = next(place for place in others if repr(rows[place].answer) != repr(rows[first].answer))
        for name in candidates:
            if cell(found[first], name) != cell(found[other], name):
                telling.setdefault(name, f"{first} and {other} have one prompt and different answers")

    for name in prose:
        if name in telling:
            advice = _how_to_add(name, layout)
            raise Invalid(f"{telling[name]}, and differ in {name!r}. {advice} If not, name only the others.")
    if 2 * len(places_of) <= sum(map(len, answers_of.values())):
        raise Invalid(
            f"Most prompts have several answers, so a part of them may be in {listed(layout.unused)}. Name each "
            "column of the prompt with --prompt-column."
        )
    doubts = {name: f"{name!r} holds text that the model won't see" for name in prose}
    doubts |= {name: f"{example}, and differ in {name!r}" for name, example in telling.items()}
    return [f"Warning: {doubt}. {_how_to_add(name, layout)}" for name, doubt in islice(doubts.items(), _MOST_WARNINGS)]


def check_answers_in_prompts(rows: Sequence[TaskRow]) -> list[str]:
    if len(rows) < 2 or not all(_stands_in(row.answer, row) for row in rows):
        return []
    # Labels that every prompt lists give nothing away.
    commonest = [answer for answer, _ in Counter(str(row.answer) for row in rows).most_common(2)]
    are_letters = all(re.fullmatch(r"\(?[A-Z]\)?", answer) for answer in commonest)
    if are_letters or (len(commonest) == 2 and all(_stands_in(one, row) for row in rows for one in commonest)):
        return []
    return [
        "Warning: every answer stands in its prompt, so a model can score by copying it. Unless finding it is the "
        "task, name another column with --answer-column, or check replies with a plug-in (--scorer)."
    ]


def _is_prose(name: str, layout: Layout, rows: dict[str, TaskRow], found: dict[str, Values]) -> bool:
    """Whether the column mostly holds sentences that are not in the prompt, and are not the whole row again."""
    filled = 0
    sentences = 0
    for place, row in islice(rows.items(), _SAMPLE):
        value = cell(found[place], name)
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            value = " ".join(value)
        if not (isinstance(value, str) and value.strip()):
            continue
        filled += 1
        text = as_text(value)
        repeats_row = as_text(cell(found[place], layout.question)) in text and str(row.answer) in text
        # Chinese and Japanese have no spaces, so each of their characters counts as a word.
        words = len(re.findall(r"[\u3040-\u9fff]|(?<!\S)[^\W\d_]+", text))
        if words >= _WORDS_IN_A_SENTENCE and text not in _whole_prompt(row) and not repeats_row:
            sentences += 1
    return 2 * sentences > filled


def _how_to_add(name: str, layout: Layout) -> str:
    if layout.is_conversation:
        return "If it is a part of the question, move it into the messages."
    flags = " ".join(f"--prompt-column {shlex.quote(column)}" for column in (name, *layout.prompt))
    return f"If it is a part of the question, give {flags}."


def _whole_prompt(row: TaskRow) -> str:
    return "\n".join(message["content"] for message in row.messages)


def _stands_in(answer: object, row: TaskRow) -> bool:
    """As a whole word, so that 4 is not found in 42."""
    prompt = _whole_prompt(row).casefold()
    for one in answer if isinstance(answer, list) else [answer]:
        text = str(one).casefold()
        start = prompt.find(text)
        while start >= 0:
            end = start + len(text)
            if not (prompt[start - 1 : start].isalnum() or prompt[end : end + 1].isalnum()):
                return True
            start = prompt.find(text, start + 1)
    return False
