"""Multiple choice: which choices a prompt offers, and which of them a reply picks."""

import re
from string import ascii_uppercase

from evomesh.scorers.marks import after_statement, marked_result
from evomesh.scorers.text import TO_ASCII, plain

Choices = dict[str, str]  # the text of each, by its capital letter

_LABEL = re.compile(r"(?<![^\s,;:])(?:[(\[]([A-Za-z])[)\]][.:]?|([A-Za-z])(?:\)|[.:](?=\s)))")
_DECORATION = re.compile(r"\\(?:text\w*|math(?:rm|bf))|\\[()\[\]]|[*`$\"{}“”]|</?answer>")
_ONLY_LETTER = re.compile(r"(?:(?:option|choice) )?[(\[']?([a-z])[)\]']?[.:!]?", re.IGNORECASE)
# A capital that stands alone, or a small letter with a bracket.
_LETTER = re.compile(r"(?<![A-Za-z0-9_°'^\\-])(?:[A-Z](?![A-Za-z0-9_+-]|'\w|\.[A-Za-z]\.)|[a-z](?=\)))")
_LEAD_IN = re.compile(r"\s*+(?:(?:option|choice|letter|therefore|probably|clearly),? )?[(\[']*", re.IGNORECASE)
_OTHER_STATEMENT = re.compile(
    r"\b(?:correct|right|best) (?:option|choice)(?: letter)?(?: is\b:?|:)|答案[是为:]+", re.IGNORECASE
)
# After "A" or "I", any other word shows that it is the article or the pronoun.
_WORD_AFTER = re.compile(r" (?!(?:is|was|and|or|because|since|as|but|seems|looks|would be|fits)\b)[a-z0-9]")
_RULED_OUT_BEFORE = re.compile(
    r"(?:\bnot|n't|\bnever|\bnor|\bneither|\bthan|\bexcept)"
    r"(?: be| choose| pick| select| say)?(?: option| choice)? \(?$",
    re.IGNORECASE,
)
_RULED_OUT_AFTER = re.compile(r"\)? (?:is|are) (?:not\b|wrong|incorrect|false|unlikely)|\)? (?:isn't|can't|cannot)")
_LISTING = re.compile(r"(?:[\s,;/&()\[\]]|\b(?:and|or|also|maybe|perhaps|possibly|option|choice)\b)*+", re.IGNORECASE)
_ALTERNATIVE = re.compile(r"\b(?:or|maybe|perhaps|possibly|(?:could|might|may)(?: also)? be)(?: option)? \(?$", re.I)
_PICK_BEFORE = re.compile(r"(?:\s\(|\b(?:option|choice|choose|pick|select|say|with) )$", re.IGNORECASE)
_PICK_AFTER = re.compile(r"[.!)\]]*\s*$|[.,:]\s| is (?:the )?(?:correct|right|best|answer)| because")
_CONTEXT_CHARACTERS = 40


def offered_choices(prompt: str) -> Choices:
    """The last list that runs A, B and so on, be it written `A.`, `A)`, `A:` or `(A)`. Earlier ones may be examples."""
    labels = list(_LABEL.finditer(prompt))
    own_line = [label for label in labels if label.start() == 0 or prompt[label.start() - 1] == "\n"]
    run = max(_last_run(own_line), _last_run(labels), key=len)
    choices = {}
    for index, label in enumerate(run):
        end = run[index + 1].start() if index + 1 < len(run) else len(prompt)
        text = prompt[label.end() : end].strip().partition("\n")[0]
        choices[ascii_uppercase[index]] = text.rstrip(",; ")
    return choices


def right_letter(answer: str, choices: Choices) -> str | None:
    """The choice that an answer names: `B`, `(B)`, `B. 15 days`, or a worked solution that marks it."""
    letter = _only_letter(answer)
    if letter:
        return letter if letter in choices or not choices else None
    if _LABEL.match(answer) or marked_result(answer) or after_statement(answer):
        return picked_letter(answer, choices)
    return None


def same_choice(reply: str, answer: str, prompt: str) -> bool:
    if plain(reply) == plain(answer):
        return True
    choices = offered_choices(prompt)
    right = _only_letter(answer) or right_letter(answer, choices) or _letter_by_text(answer, choices)
    return right is not None and picked_letter(reply, choices) == right


def picked_letter(reply: str, choices: Choices) -> str | None:
    """The one choice that a reply picks. None if it picks none, or several."""
    marked = marked_result(reply)
    text = _undecorated(reply if marked is None else marked)
    only_pick = _only_letter(text) or _letter_by_text(text, choices)
    if only_pick:
        return only_pick
    if "\n" not in text and _lists_letters(_without_choice_texts(text, choices)):
        return None

    stated = after_statement(_OTHER_STATEMENT.sub(" answer: ", text))
    if stated:
        first_line = stated.partition("\n")[0]
        only_pick = _only_letter(first_line) or _letter_by_text(first_line, choices)
        if only_pick and not stated.removeprefix(first_line).strip():
            return only_pick
    text = _without_choice_texts(stated or text, choices)
    letters = _mentioned_letters(text, choices)
    if not letters:
        return None
    first = letters[0]
    opens_reply = _LEAD_IN.fullmatch(text, 0, first.start())
    if all(letter[0].upper() == first[0].upper() for letter in letters):
        picked = bool(opens_reply) or any(_is_pick(text, letter) for letter in letters)
    else:
        picked = bool(opens_reply) and _others_only_explain(text, letters, bool(stated))
    return first[0].upper() if picked else None


def _last_run(labels: list[re.Match[str]]) -> list[re.Match[str]]:
    """The last series of at least two labels that goes A, B and so on."""
    last: list[re.Match[str]] = []
    run: list[re.Match[str]] = []
    for label in labels:
        index = ascii_uppercase.index((label[1] or label[2]).upper())
        if index == 0:
            run = [label]
        elif index == len(run):
            run.append(label)
            last = run
    return last


def _undecorated(text: str) -> str:
    return _DECORATION.sub("", text.translate(TO_ASCII)).strip()


def _only_letter(text: str) -> str | None:
    found = _ONLY_LETTER.fullmatch(text.strip())
    return found[1].upper() if found else None


def _letter_by_text(text: str, choices: Choices) -> str | None:
    """A reply may give a choice's text in place of its letter."""
    wanted = plain(_undecorated(text))
    found = [letter for letter, choice in choices.items() if wanted and plain(_undecorated(choice)) == wanted]
    return found[0] if len(found) == 1 else None


def _without_choice_texts(text: str, choices: Choices) -> str:
    """So that `D. Both A and B` or `B) Vitamin C` names one letter."""
    for letter, choice in choices.items():
        words = _undecorated(choice).removesuffix(".")
        if _LETTER.search(words) and words.lower() in text.lower():
            words = re.escape(words)
            text = re.sub(rf"\b({letter}(?:\)|(?=[.:,]| [-(])))[.:,]? ?[-(]? ?(?i:{words})(?!\w)", r"\1,", text)
    return text


def _mentioned_letters(text: str, choices: Choices) -> list[re.Match[str]]:
    """Where the text names a choice, and does not rule it out."""
    found = []
    for letter in _LETTER.finditer(text):
        before = text[max(letter.start() - _CONTEXT_CHARACTERS, 0) : letter.start()]
        if choices and letter[0].upper() not in choices:
            continue
        if letter[0].islower() and not re.search(r"(?:^|\s)\(?$", before):  # such as f(a)
            continue
        opens_sentence = re.search(r"(?:^|[.!?:\n])[\s(]*$", before)
        may_be_a_word = letter[0] == "I" or (letter[0] == "A" and opens_sentence)
        if may_be_a_word and _WORD_AFTER.match(text, letter.end()):
            continue
        if _RULED_OUT_BEFORE.search(before) or _RULED_OUT_AFTER.match(text, letter.end()):
            continue
        found.append(letter)
    return found


def _lists_letters(text: str) -> bool:
    """Such as "The answer is A. The answer is B.", where no word takes the first one back."""
    words = set(re.findall(r"[^\W\d_]+", text.lower())) - {"the", "answer", "is"}
    return len(words) > 1 and all(len(word) == 1 for word in words) and not re.search(r"\d", text)


def _is_pick(text: str, letter: re.Match[str]) -> bool:
    """In the middle of a text, a letter may as well be a variable, a unit or a part of the question."""
    before = text[max(letter.start() - _CONTEXT_CHARACTERS, 0) : letter.start()]
    if letter[0].islower() or re.search(r"[\d=/] ?$", before):
        return False
    return bool(_PICK_BEFORE.search(before) or _PICK_AFTER.match(text, letter.end()))


def _others_only_explain(text: str, letters: list[re.Match[str]], stated: bool) -> bool:
    """Whether the other letters belong to an explanation of the first, and are no further picks."""
    first = letters[0]
    other = next(letter for letter in letters if letter[0].upper() != first[0].upper())
    between = text[first.end() : other.start()]
    other_opens_a_clause = re.match(r"\)? (?:is|would|does)\b", text[other.end() :])
    if _LISTING.fullmatch(between.removeprefix(".")) and not other_opens_a_clause:
        return False
    if "\n\n" not in between and _ALTERNATIVE.search(between[-_CONTEXT_CHARACTERS:]):
        return False
    next_line_is_choice = between.count("\n") == 1 and between.endswith(("\n", "\n("))
    next_paragraph_is_choice = not stated and between.count("\n") == 2 and between.endswith(("\n\n", "\n\n("))
    if next_line_is_choice or next_paragraph_is_choice:
        return False
    return stated or "\n" in between
