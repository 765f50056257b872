"""The text of Ollama's Modelfiles. The publisher and the coordinator write them, so this module loads no torch."""

from collections.abc import Collection

from evomesh.contracts.exports import ChatFormat, ModelForm, OllamaSetup, files_by_form, gguf_name, modelfile_name
from evomesh.contracts.runs import RunSetup
from evomesh.core.redaction import Redactor

# Go's templates can't strip a text, so this drops one byte of white space at a time.
_TRIM = r"""{{- define "trim" }}{{ if . }}{{ $last := len (slice . 1) }}
  {{- if eq (slice . 0 1) " " "\n" "\t" "\r" }}{{ template "trim" (slice . 1) }}
  {{- else if eq (slice . $last) " " "\n" "\t" "\r" }}{{ template "trim" (slice . 0 $last) }}
  {{- else }}{{ . }}{{ end }}
{{- end }}{{ end }}"""
_ESCAPES = {"\\": r"\\", '"': r"\"", "\n": r"\n"}


def modelfiles(setup: RunSetup | None, stored_files: Collection[str], redactor: Redactor) -> dict[str, bytes]:
    """By their names, a Modelfile for each form of a stored model that Ollama can import."""
    if setup is None or setup.ollama is None:
        return {}
    ollama = setup.ollama.model_copy(update={"system_prompt": redactor.clean(setup.ollama.system_prompt)})
    return {modelfile_name(form): modelfile(ollama, form).encode() for form in ollama_forms(ollama, stored_files)}


def ollama_forms(ollama: OllamaSetup, stored_files: Collection[str]) -> list[ModelForm]:
    forms = [form for form in files_by_form(stored_files) if form != "adapter"]
    return [form for form in forms if form != "merged" or ollama.imports_merged]


def modelfile(ollama: OllamaSetup, form: ModelForm) -> str:
    chat = ollama.chat_format
    system_prompt = ollama.system_prompt
    system_lines = []
    if system_prompt and _can_be_quoted(system_prompt):
        system_lines.append(f'SYSTEM """{system_prompt}"""')
    elif system_prompt:
        system_lines.append("# The system prompt is in the template, because SYSTEM has no escapes for its characters.")
        written = system_prompt.strip() if "system" in chat.trimmed_roles else system_prompt
        chat = chat.model_copy(update={"before_user": chat.before_system + written + chat.system_to_user})

    # Ollama adds the first token to the prompts of our GGUF files, but not of a folder that it has converted itself.
    is_folder = form == "merged"
    lines = [
        "FROM ." if is_folder else f"FROM ./{gguf_name(form)}",
        f'TEMPLATE """{_template(chat, added_by_ollama="" if is_folder else chat.bos)}"""',
        *system_lines,
        *(f'PARAMETER stop """{token}"""' for token in ollama.stop_tokens if _can_be_quoted(token)),
        "# Greedy decoding without a penalty, as in the model's test.",
        "PARAMETER temperature 0",
        "PARAMETER repeat_penalty 1",
        f"PARAMETER num_ctx {ollama.context_tokens}",
        f"PARAMETER num_predict {ollama.reply_tokens}",
    ]
    return "\n".join(lines) + "\n"


def _template(chat: ChatFormat, added_by_ollama: str) -> str:
    """Before each message comes the text that leads to it from the last role. A later system message is a user's."""
    before_system = _literal(chat.before_system.removeprefix(added_by_ollama))
    before_user = _literal(chat.before_user.removeprefix(added_by_ollama))
    lines = [
        '{{- $previous := "" }}',
        "{{- range .Messages }}",
        '  {{- if and (not $previous) (eq .Role "system") }}' + before_system,
        "  {{- else if not $previous }}" + before_user,
        '  {{- else if eq .Role "assistant" }}' + _literal(chat.user_to_reply),
        '  {{- else if eq $previous "system" }}' + _literal(chat.system_to_user),
        '  {{- else if eq $previous "assistant" }}' + _literal(chat.reply_to_user),
        "  {{- else }}" + _literal("\n\n"),
        "  {{- end }}",
        "  " + _content(chat.trimmed_roles),
        '  {{- if and $previous (ne .Role "assistant") }}{{ $previous = "user" }}',
        "  {{- else }}{{ $previous = .Role }}{{ end }}",
    ]
    if chat.reasoning_marks:
        opens, closes = chat.reasoning_marks
        lines.append("  {{- /* Never written: Ollama reads here which marks enclose a reply's reasoning. */}}")
        lines.append("  {{- if false }}" + opens + "{{ .Thinking }}" + closes + "{{ end }}")
    lines.append("{{- end }}")
    lines.append('{{- if ne $previous "assistant" }}' + _literal(chat.generation_prompt) + "{{ end }}")
    if chat.trimmed_roles:
        lines.append(_TRIM)
    return "\n".join(lines)


def _content(trimmed_roles: list[str]) -> str:
    if not trimmed_roles:
        return "{{- .Content }}"
    roles = " ".join(f'"{role}"' for role in trimmed_roles)
    return "{{- if eq .Role " + roles + ' }}{{ template "trim" .Content }}{{ else }}{{ .Content }}{{ end }}'


def _literal(text: str) -> str:
    """An action that writes the text as it is. It is one line of printable characters, so it can't end a TEMPLATE."""
    return '{{ "' + "".join(map(_escape, text)) + '" }}'


def _escape(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    return character if character.isprintable() else f"\\U{ord(character):08x}"


def _can_be_quoted(text: str) -> bool:
    """Between triple quotes nothing can be escaped, and Ollama drops the characters that can't be printed."""
    return '"""' not in text and all(character.isprintable() or character in "\n\t" for character in text)
