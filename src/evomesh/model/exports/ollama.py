"""What a worker knows about a model and its test, and a Modelfile needs."""

from collections.abc import Sequence
from pathlib import Path

from transformers import AutoConfig, PreTrainedConfig

from evomesh.contracts.exports import OllamaSetup
from evomesh.core.messages import SYSTEM_ROLES, Message, text_of
from evomesh.model.exports.chat_format import find_chat_format
from evomesh.model.exports.errors import NotExportable
from evomesh.model.exports.families import family_of
from evomesh.model.exports.folder import SENTENCEPIECE_FILE
from evomesh.model.exports.vocabulary import Vocabulary
from evomesh.model.renderer import ChatRenderer

_MIN_CONTEXT_TOKENS = 4096
_MIN_REPLY_TOKENS = 512  # as the mesh's own endpoint allows


def describe_for_ollama(
    base_folder: Path, chat: ChatRenderer, prompts: Sequence[list[Message]], longest_context: int, max_new_tokens: int
) -> OllamaSetup | None:
    """`prompts` are the test's, and `longest_context` is in tokens. None for a model that is not covered."""
    model_config = AutoConfig.from_pretrained(base_folder, trust_remote_code=False)
    try:
        family_of(model_config)
        vocabulary = Vocabulary(chat.tokenizer)
        chat_format = find_chat_format(chat, adds_bos=vocabulary.adds_bos)
    except NotExportable:
        return None

    reply_tokens = max(max_new_tokens, _MIN_REPLY_TOKENS)
    # Ollama cuts a prompt that is too long without an error, so there is room for twice the test's longest.
    wanted_tokens = max(2 * longest_context + reply_tokens, _MIN_CONTEXT_TOKENS)
    power_of_two = 1 << (wanted_tokens - 1).bit_length()
    return OllamaSetup(
        chat_format=chat_format,
        stop_tokens=[token for token in chat.tokenizer.convert_ids_to_tokens(sorted(chat.stop_ids)) if token],
        system_prompt=_shared_system_prompt(prompts),
        context_tokens=min(power_of_two, model_config.get_text_config().max_position_embeddings),
        reply_tokens=reply_tokens,
        imports_merged=_ollama_converts(model_config, vocabulary, base_folder),
    )


def _ollama_converts(model_config: PreTrainedConfig, vocabulary: Vocabulary, base_folder: Path) -> bool:
    """Its converter lacks Qwen3, guesses the sizes of Gemma with a tower, and adds spaces to Llama 2's prompts."""
    has_sentencepiece_file = (base_folder / SENTENCEPIECE_FILE).exists()  # it prefers that to tokenizer.json
    if vocabulary.is_sentencepiece:
        return model_config.model_type == "gemma3_text" and has_sentencepiece_file
    if getattr(model_config, "attention_bias", False):  # it reorders Llama's weights for RoPE, but not the biases
        return False
    return model_config.model_type in ("llama", "qwen2") and not has_sentencepiece_file


def _shared_system_prompt(prompts: Sequence[list[Message]]) -> str | None:
    openings = [prompt[0] for prompt in prompts if prompt]
    if not openings or openings[0]["role"] not in SYSTEM_ROLES:
        return None
    is_shared = all(opening == openings[0] for opening in openings)
    return text_of(openings[0]["content"]) if is_shared else None
