"""Telling a reply's reasoning from what it says."""

_MARKS = (
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<reasoning>", "</reasoning>"),
    ("[THINK]", "[/THINK]"),  # Mistral
    ("<|channel>thought", "<channel|>"),  # Gemma
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),  # gpt-oss
)
_FINAL = "<|channel|>final<|message|>"


def left_open(prompt: str) -> str | None:
    """The mark that would close the reasoning which this prompt ends by opening."""
    return next((closes for opens, closes in _MARKS if prompt.rstrip().endswith(opens)), None)


def opening_reasoning(text: str) -> tuple[str | None, str]:
    """Only the reasoning that a reply begins with."""
    for opens, closes in _MARKS:
        if text.lstrip().startswith(opens):
            thought, _, rest = text.lstrip().removeprefix(opens).partition(closes)
            return thought.strip(), rest.strip()
    return None, text


def split_reasoning(text: str) -> tuple[str | None, str]:
    """The prompt may have opened the reasoning, and the token limit may have cut it off before its end."""
    thoughts = []
    for opens, closes in _MARKS:
        while closes in text or opens in text:
            inside, _, after = text.partition(closes)
            before, found, thought = inside.partition(opens)
            thoughts.append((thought if found else before).strip())
            text = (before if found else "") + after
    text = text.removeprefix(_FINAL)
    return ("\n\n".join(filter(None, thoughts)), text.strip()) if thoughts else (None, text)
