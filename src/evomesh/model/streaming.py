"""Telling a caller of a reply's text while it is sampled."""

from dataclasses import dataclass, field

from evomesh.core.completions import ChatRequest, Delta, TextField
from evomesh.model.renderer import ChatRenderer

_TOKENS_PER_STRIDE = 512  # each time the whole reply is decoded, so a long one is decoded less often


@dataclass
class TextStream:
    """A turn's `on_token`. What is still held back at the end reaches the caller with the completion."""

    model: str
    chat: ChatRenderer
    request: ChatRequest
    prompt: list[int]
    _sent: dict[TextField, str] = field(default_factory=dict)

    def __call__(self, sampled: list[int]) -> None:
        assert self.request.on_delta
        if len(sampled) % (1 + len(sampled) // _TOKENS_PER_STRIDE):
            return
        reasoning, content = self.chat.parse_start(sampled, self.request.callable_tools, self.request.stop, self.prompt)
        texts: dict[TextField, str] = {"reasoning_content": reasoning}
        if not self.request.forced_tools:
            texts["content"] = content
        for name, text in texts.items():
            sent = self._sent.get(name, "")
            if len(text) > len(sent) and text.startswith(sent):
                self._sent[name] = text
                self.request.on_delta(Delta(model=self.model, field=name, start=len(sent), text=text[len(sent) :]))
