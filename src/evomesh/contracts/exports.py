"""The forms in which a run's model leaves the mesh, and the files of each."""

from collections.abc import Collection
from typing import Literal, get_args

from pydantic import BaseModel, Field

from evomesh.core.names import Name, RunId

GgufType = Literal["f16", "q8_0"]
ModelForm = Literal["adapter", "merged", "f16", "q8_0"]  # `merged` is any full model, also a fully tuned one

GGUF_TYPES: tuple[GgufType, ...] = get_args(GgufType)


class ChatFormat(BaseModel):
    """A chat template without tools, as the fixed texts that it writes between messages."""

    bos: str  # the start of every prompt, if a runtime adds that token itself to the prompts of a GGUF file
    before_system: str
    before_user: str  # in a conversation without a system message, so it holds the template's default system prompt
    system_to_user: str
    user_to_reply: str
    reply_to_user: str
    generation_prompt: str  # after the last user message
    trimmed_roles: list[str]  # the template strips the white space around their messages
    reasoning_marks: list[str]  # the opening and the closing mark, if the model reasons


class OllamaSetup(BaseModel):
    """What a Modelfile needs to prompt the model as its test did."""

    chat_format: ChatFormat
    stop_tokens: list[str]
    system_prompt: str | None  # if all test tasks have the same. It is not redacted
    context_tokens: int
    reply_tokens: int
    imports_merged: bool  # Ollama's own converter reads the merged folder


class ModelFile(BaseModel):
    name: Name
    sha256: str | None = Field(description="Null for a model that was stored without checksums.")


class ModelListing(BaseModel):
    """The forms that a run's model was stored in."""

    run_id: RunId
    forms: dict[ModelForm, list[ModelFile]]
    passed_gate: bool | None = Field(description="Null if the run's test episodes were deleted.")


def gguf_name(gguf_type: str) -> str:
    return f"model-{gguf_type}.gguf"


def modelfile_name(form: ModelForm) -> str:
    return "Modelfile" if form == "merged" else f"Modelfile.{form}"


def files_by_form(names: Collection[str]) -> dict[ModelForm, list[str]]:
    """Sort the files of a model's repository into forms. The form that transformers or peft loads comes first."""
    gguf_forms: dict[ModelForm, list[str]] = {}
    for gguf_type in GGUF_TYPES:
        if gguf_name(gguf_type) in names:
            gguf_forms[gguf_type] = [
                name for name in names if name in (gguf_name(gguf_type), modelfile_name(gguf_type))
            ]
    taken = {name for files in gguf_forms.values() for name in files}
    folder_form: ModelForm = "adapter" if "adapter_config.json" in names else "merged"
    return {folder_form: [name for name in names if name not in taken], **gguf_forms}
