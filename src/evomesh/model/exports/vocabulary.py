"""A tokenizer in GGUF's terms. llama.cpp has its own tokenizers, so this finds the one that gives the same tokens.

It reads the tokenizer as transformers has built it, which is not always what `tokenizer.json` says.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from gguf import GGUFWriter, TokenType

from evomesh.model.exports.chat_format import render_prompt
from evomesh.model.exports.errors import NotExportable

_SPACE = "▁"  # as SentencePiece writes it
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")

# llama.cpp knows a pre-tokenizer by its name. The key is its steps, and whether a word that is a token skips merging.
_CONTRACTIONS_AND_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_MARKS_AND_SPACES = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_PRE_TOKENIZERS = {
    (("words of GPT-2",), False): "gpt-2",
    (("single digits", "words of GPT-2"), False): "smollm",
    ((_CONTRACTIONS_AND_WORDS + r"|\p{N}|" + _MARKS_AND_SPACES, "bytes"), False): "qwen2",
    ((_CONTRACTIONS_AND_WORDS + r"|\p{N}{1,3}|" + _MARKS_AND_SPACES, "bytes"), True): "llama-bpe",
}


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        """Raises `NotExportable` if llama.cpp has no tokenizer like this one."""
        self._tokenizer = tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise NotExportable("its tokenizer is not one of the tokenizers library")
        description = json.loads(backend.to_str())
        self._model = description["model"]
        if self._model["type"] != "BPE":
            raise NotExportable(f"its tokenizer is {self._model['type']}, and only BPE is covered")
        self._added = {token["id"]: token for token in description["added_tokens"]}
        normalizers = _steps(description["normalizer"], "normalizers")
        pre_tokenizers = _steps(description["pre_tokenizer"], "pretokenizers")

        self.is_sentencepiece = bool(self._model["byte_fallback"])
        if self.is_sentencepiece:
            _require_only_spaces_change([*normalizers, *pre_tokenizers])
            self.pre_tokenizer = "default"
        else:
            self.pre_tokenizer = _name_pre_tokenizer(normalizers, pre_tokenizers, self._model["ignore_merges"])

        prompt = render_prompt(tokenizer, ["user"], ["Go."])
        first_id = tokenizer.encode(prompt, add_special_tokens=False)[0]
        # A runtime adds the token to every prompt, so it must be both the tokenizer's habit and the template's.
        self.adds_bos = first_id == tokenizer.bos_token_id == tokenizer.encode("a")[0]
        self._adds_space = self._gets_space(after=tokenizer.eos_token)
        if first_id not in self._added and self._gets_space(after="") != self._adds_space:
            raise NotExportable("its tokenizer puts a space only before the first text, which llama.cpp can't")

    def add_to(self, writer: GGUFWriter, size: int, stop_ids: Sequence[int]) -> None:
        """`size` is the number of the model's embeddings, which may be more or fewer than the tokenizer's tokens."""
        texts = {token_id: text for text, token_id in self._model["vocab"].items()}
        texts |= {token_id: token["content"] for token_id, token in self._added.items()}
        tokens = [texts.get(token_id, f"[PAD{token_id}]") for token_id in range(size)]
        types = [self._type_of(token_id, texts.get(token_id)) for token_id in range(size)]

        writer.add_tokenizer_model("llama" if self.is_sentencepiece else "gpt2")
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        if self.is_sentencepiece:
            writer.add_token_scores(self._scores(tokens))
            writer.add_add_space_prefix(self._adds_space)
        else:
            writer.add_token_merges([" ".join(pair) for pair in self._model["merges"]])
        self._add_special_ids(writer, stop_ids)

    def _add_special_ids(self, writer: GGUFWriter, stop_ids: Sequence[int]) -> None:
        tokenizer = self._tokenizer
        # Without these two ids, a runtime takes an ordinary token for each.
        bos_id = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        other_stop_ids = [token_id for token_id in stop_ids if token_id != tokenizer.eos_token_id]
        writer.add_bos_token_id(bos_id)
        writer.add_eot_token_id(other_stop_ids[-1] if other_stop_ids else tokenizer.eos_token_id)

        writer.add_eos_token_id(tokenizer.eos_token_id)
        if len(other_stop_ids) > 1:
            writer.add_eom_token_id(other_stop_ids[-2])
        writer.add_array("tokenizer.ggml.eos_token_ids", [tokenizer.eos_token_id, *other_stop_ids])  # for Ollama
        if tokenizer.unk_token_id is not None:
            writer.add_unk_token_id(tokenizer.unk_token_id)
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)

    def _type_of(self, token_id: int, text: str | None) -> TokenType:
        if text is None:
            return TokenType.UNUSED
        if self.is_sentencepiece and _BYTE_TOKEN.fullmatch(text):
            return TokenType.BYTE
        if token_id not in self._added:
            return TokenType.NORMAL
        if self._added[token_id]["special"]:
            return TokenType.CONTROL
        # Gemma adds runs of white space. Ollama would match the shortest first, so they are left to merging.
        if self.is_sentencepiece and text.replace(_SPACE, " ").isspace():
            return TokenType.NORMAL
        return TokenType.USER_DEFINED

    def _scores(self, tokens: list[str]) -> list[float]:
        """SentencePiece merges the pair whose token has the highest score, so an earlier merge gets a higher one."""
        ranks: dict[str, int] = {}
        for left, right in self._model["merges"]:
            ranks.setdefault(left + right, len(ranks))
        return [-float(ranks.get(token, len(ranks))) for token in tokens]

    def _gets_space(self, after: str) -> bool:
        """Whether the tokenizer puts a space before a text that follows this token."""
        pieces = self._tokenizer.tokenize(f"{after}a")
        return self.is_sentencepiece and _SPACE in "".join(pieces).removeprefix(after)


def _steps(component: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    return [step for part in component[key] for step in _steps(part, key)]


def _require_only_spaces_change(steps: list[dict[str, Any]]) -> None:
    for step in steps:
        match step:
            case {"type": "Metaspace"} | {"type": "Prepend", "prepend": "▁"}:
                pass
            case {"type": "Replace" | "Split", "pattern": {"String": " "}}:
                pass
            case _:
                raise NotExportable(f"its tokenizer has the step {step['type']}, which llama.cpp's lacks")


def _name_pre_tokenizer(normalizers: list[dict[str, Any]], steps: list[dict[str, Any]], ignore_merges: bool) -> str:
    for normalizer in normalizers:
        if normalizer["type"] != "NFC":  # llama.cpp lacks that too, but nearly all text is in NFC already
            raise NotExportable(f"its tokenizer has the step {normalizer['type']}, which llama.cpp's lacks")
    name = _PRE_TOKENIZERS.get((tuple(map(_describe, steps)), ignore_merges))
    if name is None:
        raise NotExportable("its tokenizer splits text unlike those of GPT-2, SmolLM, Llama 3 and Qwen")
    return name


def _describe(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": use_regex}:
            return "words of GPT-2" if use_regex else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "single digits"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
    return "unknown"
