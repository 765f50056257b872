"""Holding a reply to a JSON schema or to a tool call while it is sampled, with llguidance."""

from collections.abc import Sequence
from functools import lru_cache, partial
from weakref import WeakKeyDictionary

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer

from evomesh.core.completions import ChatRequest, ChatRequestError
from evomesh.core.errors import Invalid
from evomesh.core.messages import Message
from evomesh.core.text import shorten, storable
from evomesh.model.grammars import Grammar
from evomesh.model.renderer import ChatRenderer

_LIMITS = LLParserLimits(verbose_errors=False)
_tokenizers: WeakKeyDictionary[ChatRenderer, tuple[LLTokenizer, dict[str, int]]] = WeakKeyDictionary()


class GrammarConstraint:
    """For one turn."""

    def __init__(self, chat: ChatRenderer, request: ChatRequest) -> None:
        self._param = "tool_choice" if request.forced_tools else "response_format"
        tokenizer, special_tokens = self._tokenizer_for(chat)
        write_reply = partial(chat.write_probe_reply, thinking=request.thinking)
        self._grammar = Grammar(write_reply, special_tokens, chat.may_reason(request.thinking))
        try:
            for tool in request.callable_tools:
                self._grammar.allow_call(tool)
            if request.reply_schema is not None and not request.forced_tools:
                self._grammar.allow_json(request.reply_schema)
        except Invalid as error:
            raise self._refusal(str(error)) from error
        self.grammar = self._grammar.source  # in llguidance's Lark, for a server that enforces it itself
        self._matcher = LLMatcher(tokenizer, self.grammar, log_level=0, limits=_LIMITS)
        self._consumed = 0
        self.mask_after([])  # some schemas fail only now
        self._raise_if_failed()

    def mask_after(self, sampled: Sequence[int]) -> bytes:
        """A matcher that has failed allows only the end of the turn."""
        self._consume(sampled)
        return _interned(self._matcher.compute_bitmask())

    def read(self, sampled: Sequence[int]) -> Message:
        """The reply of a turn that has ended by itself."""
        self._consume(sampled)
        self._raise_if_failed()
        captures = {name: text.decode(errors="replace") for name, text in self._matcher.get_captures()}
        message: Message = storable(self._grammar.read(captures))
        return message

    def _consume(self, sampled: Sequence[int]) -> None:
        self._matcher.consume_tokens(list(sampled[self._consumed :]))
        self._consumed = len(sampled)

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            raise self._refusal(self._matcher.get_error().partition("\n")[0])

    def _refusal(self, reason: str) -> ChatRequestError:
        message = f"The schema can't be enforced: {shorten(reason, 300)}"
        return ChatRequestError(message, code="invalid_schema", param=self._param)

    def _tokenizer_for(self, chat: ChatRenderer) -> tuple[LLTokenizer, dict[str, int]]:
        """With the tokens that a grammar must name by their ids. It takes about a second to build."""
        if chat not in _tokenizers:
            try:
                tokenizer = from_tokenizer(chat.tokenizer, eos_token=sorted(chat.stop_ids))
            except ValueError as error:
                message = f"This model's replies can't be constrained, because of its tokenizer: {error}"
                raise ChatRequestError(message, code="unsupported_parameter", param=self._param) from error
            added = chat.tokenizer.get_added_vocab()
            special = {text: token for text, token in added.items() if tokenizer.is_special_token(token)}
            _tokenizers[chat] = (tokenizer, special)
        return _tokenizers[chat]


@lru_cache(4096)
def _interned(mask: bytes) -> bytes:
    """Turns keep their masks for the update, and most masks are equal."""
    return mask
