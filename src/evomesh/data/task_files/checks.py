"""Signs that tasks are not what the user meant, though every row could be read."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice

from evomesh.core.errors import Invalid
from evomesh.data.task_files.cells import as_text
from evomesh.data.task_files.columns import Values, cell, name_key, quoted
from evomesh.data.task_files.layout import Layout
from evomesh.data.task_files.task_set import TaskRow
from evomesh.scorers import answers
from evomesh.scorers.text import prompt_text

_SAMPLE_ROWS = 500
_MAX_WARNINGS = 3
_MIN_SENTENCE_WORDS = 5
_NO_PART_OF_A_QUESTION = re.compile(
    "answer|solution|rationale|expla|reason|thought|cot$|output|response|completion|predict|reject|chosen|"
    "target|reference|equation|formula|distractor|note|comment|source|canary|id$|idx$|index$"
)

_START_OF_TEXT = r"\s*(?:<s>|<bos>|<\|begin_of_text\|>|<\|startoftext\|>|<\uff5cbegin\u2581of\u2581sentence\uff5c>)?\s*"
# For each family of chat templates, how its first turn opening, and the marker before the model's turn.
_TEMPLATES = [
    re.compile(rf"{_START_OF_TEXT}({opening}).*?({closing})", re.DOTALL)
    for opening, closing in (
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
    """Refuse a text that is laid out as a chat template's turns. One that only mentions a marker is fine."""
    for message in row.messages:
        for template in _TEMPLATES:
            markers = template.match(message["content"])
            if markers:
                raise Invalid(
                    f"the prompt is in a chat template already ({markers[1]} … {markers[2]}), and the model's own "
                    "would be put around it. Give the plain question, or chat messages, without these markers."
                )


def check_unused_columns(rows: dict[str, TaskRow], records: dict[str, Values], layout: Layout) -> list[str]:
    """Refuse if an unused column seems to be what tells tasks apart. Return warnings if it only might be."""
    if not layout.unused:
        return []
    places_by_prompt: dict[str, list[str]] = defaultdict(list)
    for place, row in rows.items():
        places_by_prompt[row.id].append(place)

    candidates = [name for name in layout.unused if not _NO_PART_OF_A_QUESTION.search(name_key(name))]
    differing: dict[str, str] = {}  # the columns that differ where one prompt has different answers, with an example
    for first, *others in places_by_prompt.values():
        conflicting = [place for place in others if repr(rows[place].answer) != repr(rows[first].answer)]
        if not conflicting:
            continue
        other = conflicting[0]
        for name in candidates:
            if cell(records[first], name) != cell(records[other], name):
                differing.setdefault(name, f"{first} and {other} have one prompt and different answers")

    prose = [name for name in candidates if _is_prose(name, layout, rows, records)]
    for name in prose:
        if name in differing:
            advice = _how_to_add(name, layout)
            raise Invalid(f"{differing[name]}, and differ in {name!r}. {advice} If not, name only the others.")
    answer_counts = [len({repr(rows[place].answer) for place in places}) for places in places_by_prompt.values()]
    if sum(answer_counts) >= 2 * len(answer_counts):
        raise Invalid(
            f"Most prompts have several answers, so a part of them may be in {quoted(layout.unused)}. Name each "
            "column of the prompt with --prompt-column."
        )

    reasons = {name: f"{name!r} holds text that the model won't see" for name in prose}
    reasons |= {name: f"{example}, and differ in {name!r}" for name, example in differing.items()}
    warnings = [f"Warning: {reason}. {_how_to_add(name, layout)}" for name, reason in reasons.items()]
    return warnings[:_MAX_WARNINGS]


def check_answers_in_prompts(rows: Sequence[TaskRow]) -> list[str]:
    if len(rows) < 2 or not all(_is_in_prompt(row.answer, row) for row in rows):
        return []
    # Labels that every prompt lists give nothing away.
    counts = Counter(str(row.answer) for row in rows)
    commonest = [answer for answer, _ in counts.most_common(2)]
    if all(re.fullmatch(r"\(?[A-Z]\)?", answer) for answer in commonest):
        return []
    if len(commonest) == 2 and all(_is_in_prompt(answer, row) for row in rows for answer in commonest):
        return []
    return [
        "Warning: every answer stands in its prompt, so a model can score by copying it. Unless finding it is the "
        "task, name another column with --answer-column, or check replies with a plug-in (--scorer)."
    ]


def _is_prose(name: str, layout: Layout, rows: dict[str, TaskRow], records: dict[str, Values]) -> bool:
    """Whether the column mostly holds sentences that are not in the prompt, and are not the whole row again."""
    filled = 0
    sentences = 0
    for place, row in islice(rows.items(), _SAMPLE_ROWS):
        value = cell(records[place], name)
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            value = " ".join(value)
        if not (isinstance(value, str) and value.strip()):
            continue
        filled += 1
        text = as_text(value)
        repeats_row = as_text(cell(records[place], layout.question)) in text and str(row.answer) in text
        # Chinese and Japanese have no spaces, so each of their characters counts as a word.
        words = len(re.findall(r"[\u3040-\u9fff]|(?<!\S)[^\W\d_]+", text))
        if words >= _MIN_SENTENCE_WORDS and text not in prompt_text(row.prompt) and not repeats_row:
            sentences += 1
    return 2 * sentences > filled


def _how_to_add(name: str, layout: Layout) -> str:
    if layout.is_conversation:
        return "If it is a part of the question, move it into the messages."
    flags = " ".join(f"--prompt-column {shlex.quote(column)}" for column in (name, *layout.prompt))
    return f"If it is a part of the question, give {flags}."


def _is_in_prompt(answer: object, row: TaskRow) -> bool:
    """As a whole word, so that 4 is not found in 42."""
    prompt = prompt_text(row.prompt).casefold()
    for alternative in answers(answer):
        text = str(alternative).casefold()
        start = prompt.find(text)
        while start >= 0:
            end = start + len(text)
            if not (prompt[start - 1 : start].isalnum() or prompt[end : end + 1].isalnum()):
                return True
            start = prompt.find(text, start + 1)
    return False
