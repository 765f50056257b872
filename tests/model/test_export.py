"""What a base model must bring, and what an exported one takes along."""

import pytest
from transformers import BertTokenizer, GenerationConfig

from evomesh.core.errors import Invalid
from evomesh.model import checks
from tests.support.models import CHATML, load_policy, random_model, word_tokenizer


@pytest.mark.parametrize("settings", [{"merge": True}, {"tune": "all"}])
def test_a_full_model_stops_at_the_tokens_that_ended_its_turns(tmp_path, settings):
    tokenizer = word_tokenizer()
    tokenizer.add_tokens(["<|call|>"], special_tokens=True)
    tokenizer.chat_template = CHATML + "{% if false %}<|call|>{% endif %}"
    random_model(tmp_path / "base", tokenizer=tokenizer)
    load_policy(tmp_path / "base", **settings).export(tmp_path / "exported")
    stop_ids = GenerationConfig.from_pretrained(tmp_path / "exported").eos_token_id
    assert tokenizer.convert_ids_to_tokens(stop_ids) == ["<|end|>", "<|call|>"]


def test_a_vocabulary_in_a_less_usual_file_is_accepted(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"]
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}, eos_token="[SEP]").save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(Invalid, match="has no tokenizer"):
        checks.require_tokenizer("tiny", tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    checks.require_tokenizer("tiny", tmp_path)
