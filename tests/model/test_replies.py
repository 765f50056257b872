"""Unfinished replies, reasoning, a template's markers inside text, and the thinking setting."""

import asyncio
from contextlib import closing
from importlib.resources import files
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from evomesh.chat.openai_client import OpenAIClient
from evomesh.chat.openai_requests import read_request
from evomesh.chat.reasoning import separate
from evomesh.contracts.rollouts import AgentSpec, RolloutOutcome
from evomesh.core.completions import ChatRequest, Completion
from evomesh.core.messages import function_tool, number_calls, text_message, tool_call_message
from evomesh.core.model_servers import ModelServer
from evomesh.core.run_config import RunConfig
from evomesh.core.tasks import Task
from evomesh.envs.agent_env import AgentEnvironment
from evomesh.envs.search.environment import Search
from evomesh.model.renderer import ChatRenderer
from evomesh.model.sampler import decode_completion, encode_request
from evomesh.model.sampling import SamplingParams
from evomesh.rollout.metrics import summarize, unfinished_warning
from evomesh.rollout.mixture import EnvironmentMixture
from evomesh.rollout.record import EpisodeRecord
from evomesh.train.imitation import answer_turn
from tests.support.environments import uploaded
from tests.support.models import load_policy, random_model, word_tokenizer
from tests.support.runners import calls, model_server
from tests.support.toys import Scripted, piece_tokenizer

ASKED = [text_message("user", "How many?")]
FIELDS = {"path": {"type": "string"}, "keep": {"type": "integer"}}
TOOLS = [function_tool("trim", "Shorten a file.", {"type": "object", "properties": FIELDS})]
CALL = {"name": "trim", "arguments": {"path": "notes.txt", "keep": 25}}
SUMS = "prompt,answer\n" + "".join(f"What is {n} plus {12 - n}?,12\n" for n in range(10))
CHATML = ["<|im_end|>", "<|im_start|>"]
# Each family's special tokens. The first ends a turn.
SPECIAL = {
    "deepseek_r1_distill": ["<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"],  # noqa: RUF001
    "deepseekv3_v5": ["<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"],  # noqa: RUF001
    "gemma3": ["<end_of_turn>", "<start_of_turn>"],
    "gemma4_v10": ["<turn|>", "<|turn>", "<|channel>", "<channel|>"],
    "glm4moe": ["<|observation|>", "<|user|>", "<|assistant|>"],
    "gptoss": ["<|return|>", "<|start|>", "<|end|>", "<|channel|>", "<|message|>"],
    "mistral_medium_3_5": ["</s>", "[INST]", "[/INST]", "[THINK]", "[/THINK]"],
    "qwen3": CHATML,
    "qwen3_5_think": CHATML,
    "qwen3_thinking_2507": CHATML,
    "smollm2": CHATML,
}


def tokenizer_of(family):
    """Every byte is a token. As in Qwen's, the marks of reasoning and calls are added tokens, but not special ones."""
    core = Tokenizer(models.BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    template = (files("trl") / "chat_templates" / f"{family}.jinja").read_text()
    end, *others = SPECIAL[family]
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token=end, extra_special_tokens=others, chat_template=template
    )
    if "</think>" in template:
        tokenizer.add_tokens(["<think>", "</think>"])
    if "<tool_call>" in template:
        tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    return tokenizer


def chat_of(family, thinking=False):
    tokenizer = tokenizer_of(family)
    return ChatRenderer(tokenizer, {tokenizer.eos_token_id}, thinking)


def tokens_of(chat, text):
    return chat.tokenizer.encode(text, add_special_tokens=False)


def added_in(tokens):
    return [token for token in tokens if token > 255]


def calls_in(message):
    return [call["function"] for call in message.get("tool_calls", ())]


def local(family, text, *, ends=True, **fields):
    """The answer of a model that writes this text, unless a stop string ends it sooner."""
    chat = chat_of(family)
    policy = SimpleNamespace(chat=chat, context_limit=None, name="scripted")
    script = tokens_of(chat, text) + ([chat.tokenizer.eos_token_id] if ends else [])
    sampling = SamplingParams(0, len(script), chat.stop_ids)
    asked = ChatRequest(messages=ASKED, **fields)
    turn = encode_request(policy, asked, "seed", sampling)
    while not sampling.finished(turn):
        turn.sampled.append(script[len(turn.sampled)])
    return decode_completion(policy, asked, turn, sampling)


def outside(message, finish_reason="stop"):
    async def ask(url):
        model = OpenAIClient("teacher", ModelServer(url=url))
        try:
            return await model.ask(ChatRequest(messages=ASKED), 0, None)
        finally:
            await model.close()

    document = {"choices": [{"message": message, "finish_reason": finish_reason}]}
    with model_server(lambda _: (200, document)) as server:
        return asyncio.run(ask(server.url))


def played(source, *answers, runners=None):
    """An episode in which the model gives these answers."""
    left = iter(answers)

    async def model(request, seed):
        return next(left)

    with closing(EnvironmentMixture({"mine": source}, RunConfig(), runners=runners)) as mixture:
        name, task = mixture.draw("train", 1, "seed")[0]
        episode = EpisodeRecord(name, task, seed="seed")
        mixture.loop.run(mixture.episode_runners[name].play(episode, model, len(answers)))
    return episode


def answer(text, **flags):
    return Completion(
        message=text_message("assistant", text), finish_reason="stop", prompt_tokens=1, completion_tokens=1, **flags
    )


def verdict(episode):
    return episode.reward, episode.success, episode.ending


RIGHT = (1, True, "done")
WRONG = (0, False, "done")
UNFINISHED = (0, False, "unfinished")


@pytest.mark.parametrize(
    ("family", "text", "ends", "expected"),
    [
        ("smollm2", "It is 12", True, RIGHT),
        ("smollm2", "It is 12", False, UNFINISHED),
        ("smollm2", "<think>It is 12", True, UNFINISHED),
        ("smollm2", "12\n<think>But", True, UNFINISHED),
        ("deepseek_r1_distill", "Perhaps 12", True, UNFINISHED),
        ("deepseek_r1_distill", "Perhaps 12", False, UNFINISHED),
        ("deepseek_r1_distill", "Perhaps 12</think>It is 3", True, WRONG),
        ("deepseek_r1_distill", "Perhaps 3</think>It is 12", True, RIGHT),
        ("deepseek_r1_distill", "Perhaps 3</think>It is 12", False, UNFINISHED),
        ("gptoss", "<|channel|>analysis<|message|>Perhaps 12", True, UNFINISHED),
    ],
)
def test_a_scorer_sees_only_the_finished_replies_of_a_local_model(family, text, ends, expected):
    assert verdict(played(uploaded(SUMS, scorer="number"), local(family, text, ends=ends))) == expected


@pytest.mark.parametrize(
    ("message", "finish_reason", "expected"),
    [
        ({"content": "We begin with 12"}, "length", UNFINISHED),
        ({"content": "<think>Perhaps 12"}, "stop", UNFINISHED),
        ({"content": None, "reasoning_content": "Perhaps 12"}, "stop", UNFINISHED),
        ({"content": "Perhaps 12.\n</think>\n\nWho knows?"}, "stop", WRONG),
        ({"content": "Perhaps 3.\n</think>\n\n12"}, "stop", RIGHT),
    ],
)
def test_a_scorer_sees_only_the_finished_replies_of_an_outside_server(message, finish_reason, expected):
    assert verdict(played(uploaded(SUMS, scorer="number"), outside(message, finish_reason))) == expected


def test_an_outside_servers_call_is_dropped_if_it_was_cut_or_stands_in_open_reasoning():
    two = calls(("trim", CALL["arguments"]), ("trim", {"path": "other.txt"}))
    assert calls_in(outside({"tool_calls": two}, "length").message) == [CALL]
    drafted = outside({"content": "<think>I could", "tool_calls": two}, "tool_calls")
    assert calls_in(drafted.message) == []
    assert drafted.finish_reason == "stop"


def test_the_corpus_search_takes_no_unfinished_answer():
    def answered(**flags):
        source = Search.generated()
        with closing(EnvironmentMixture({"mine": Search.generated()}, RunConfig())) as mixture:
            _, task = mixture.draw("train", 1, "seed")[0]
        return played(source, answer(source.solution(task)[-1], **flags))

    assert verdict(answered()) == RIGHT
    assert verdict(answered(cut_off=True)) == UNFINISHED


def test_an_environment_gives_its_own_reward_for_an_unfinished_reply():
    episode = played(Scripted([1]), answer("half", cut_off=True))
    assert verdict(episode) == RIGHT
    assert summarize([episode])["unfinished_reply_rate"] == 1
    assert "rewarded as usual" in unfinished_warning([episode], "step", 6)[1]


class OneAttempt:
    """Runners whose agent calls the model some times, and returns a given result."""

    def __init__(self, turns, result):
        self._turns = turns
        self._result = result

    async def run(self, settings, task_id, task, ask):
        for turn in range(self._turns):
            await ask(1, ChatRequest(messages=ASKED, request=str(turn)))
        unused = {"error": None, "refusal": None, "resources": "", "span_count": 0}
        delivered = list(range(self._turns))
        return RolloutOutcome(
            id="one", attempt=1, status="succeeded", result=self._result, delivered=delivered, **unused
        )


@pytest.mark.parametrize(
    ("answers", "result", "expected"),
    [
        ([answer("12", cut_off=True)], {}, UNFINISHED),
        ([answer("So 12 and", cut_off=True)], {"answer": "12"}, UNFINISHED),
        ([answer("", unclosed=True)], {"answer": "12"}, UNFINISHED),
        ([answer("Let me", cut_off=True), answer("12")], {}, RIGHT),
        ([answer("12"), answer("To check 12, we", cut_off=True)], {"answer": "12"}, RIGHT),
        ([answer("12", cut_off=True)], {"reward": 1.0}, RIGHT),
    ],
)
def test_an_agents_answer_is_not_scored_if_it_came_from_an_unfinished_reply(answers, result, expected):
    single_turn = uploaded(SUMS, scorer="number")
    agent = AgentEnvironment("mine", AgentSpec(), single_turn._uploaded, lambda reply, task: float("12" in reply))
    assert verdict(played(agent, *answers, runners=OneAttempt(len(answers), result))) == expected


def test_unfinished_replies_stay_in_the_denominator_and_are_warned_of():
    answers = [
        local("smollm2", "12"),
        local("smollm2", "So, 12", ends=False),
        local("deepseek_r1_distill", "Or 12?", ends=False),
        local("deepseek_r1_distill", "12"),
    ]
    episodes = [played(uploaded(SUMS, scorer="number"), completion) for completion in answers]
    metrics = summarize(episodes)
    assert metrics["success_rate"] == 0.25
    assert metrics["unfinished_reply_rate"] == 0.75
    assert metrics["episode_errors"] == 0

    words, figures = unfinished_warning(episodes, "baseline", 6)
    assert "starting model" in words
    assert "2 of 4 replies were cut off by max_new_tokens (6)" in figures
    assert "3 of 4 episodes count as failures" in figures
    assert "1 of 4 replies ended with their reasoning still open" in figures
    assert "final test" in unfinished_warning(episodes, "final", 64)[0]
    assert unfinished_warning(episodes[:1], "step", 64) is None
    assert unfinished_warning([EpisodeRecord("mine", Task("1", {}))], "step", 64) is None


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "glm4moe", "mistral_medium_3_5", "smollm2"])
def test_a_call_that_is_cut_anywhere_is_whole_or_none(family):
    chat = chat_of(family)
    tokens = chat.encode_reply(ASKED, number_calls(tool_call_message([CALL]), []), TOOLS)
    read = [calls_in(chat.parse(tokens[:length], TOOLS).message) for length in range(len(tokens) + 1)]
    assert read[-1] == [CALL]
    assert all(found in ([], [CALL]) for found in read)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "gemma4_v10"])
def test_a_tokenizers_own_parser_completes_no_call(family):
    from trl.chat_template_utils import add_response_schema

    tokenizer = add_response_schema(tokenizer_of(family))
    chat = ChatRenderer(tokenizer, {tokenizer.eos_token_id})
    tokens = chat.encode_reply(ASKED, number_calls(tool_call_message([CALL]), []), TOOLS)
    read = [calls_in(chat.parse(tokens[:length], TOOLS).message) for length in range(len(tokens) + 1)]
    assert read[-1] == [CALL]
    assert all(found in ([], [CALL]) for found in read)


@pytest.mark.parametrize("own_parser", [False, True])
@pytest.mark.parametrize("value", ["notes.txt", "25"])
def test_a_call_with_an_argument_left_open_is_no_call(value, own_parser):
    from trl.chat_template_utils import add_response_schema

    tokenizer = tokenizer_of("qwen3_5_think")
    chat = ChatRenderer(add_response_schema(tokenizer) if own_parser else tokenizer, {tokenizer.eos_token_id})
    whole = tokenizer.decode(chat.encode_reply(ASKED, number_calls(tool_call_message([CALL]), []), TOOLS))
    broken = whole.replace(f"{value}\n</parameter>", value)
    assert calls_in(chat.parse(tokens_of(chat, broken), TOOLS).message) == []


DRAFT = '<tool_call>\n{"name": "trim", "arguments": {"path": "draft"}}\n</tool_call>'
REAL = '<tool_call>\n{"name": "trim", "arguments": {"path": "notes.txt", "keep": 25}}\n</tool_call>'


@pytest.mark.parametrize(
    ("family", "text", "content", "expected"),
    [
        ("qwen3_thinking_2507", f"Say {DRAFT}? No.\n</think>\n\nNothing to do.", "Nothing to do.", []),
        ("qwen3_thinking_2507", f"Say {DRAFT}? No.\n</think>\n\n{REAL}", "", [CALL]),
        ("qwen3_thinking_2507", f"Say {DRAFT}", "", []),
        ("qwen3", f"Say {DRAFT}? No.\n</think>\n\nNothing to do.", "Nothing to do.", []),
        ("qwen3", f"Wait.\n<think>{DRAFT}</think>{REAL}", "Wait.", [CALL]),
        ("qwen3", f"{REAL}\n<think>{DRAFT}</think>", "", [CALL]),
        ("smollm2", '<think>\ntrim(path="draft")\n', "", []),
    ],
)
def test_a_call_inside_reasoning_is_no_call(family, text, content, expected):
    message = local(family, text, tools=TOOLS).message
    assert message["content"] == content
    assert calls_in(message) == expected


@pytest.mark.parametrize(
    "text",
    [
        "Use a <reasoning> element. It is 12.",
        "It is 12. <reasoning> would be the tag.",
        "Write <think> and </think> around it. It is 12.",
        "End it with </reasoning>, and say 12.",
        "The marks are `<think>` and\n`</think>`.",
        "Like this:\n```xml\n<thinking>\nwhy\n</thinking>\n```\nIt is 12.",
    ],
)
def test_a_reply_that_mentions_marks_keeps_all_its_text(text):
    parts = separate(text)
    assert parts.reasoning is None
    assert parts.text == text
    assert not parts.unclosed


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("deepseek_r1_distill", "One.\nTwo.\n</think>\n\n12\nmore"),
        ("smollm2", "<think>One.\nTwo.</think>\n\n12\nmore"),
    ],
)
def test_a_stop_string_counts_only_after_reasoning(family, text):
    stopped = local(family, text, stop=["\n"])
    assert stopped.message["reasoning_content"] == "One.\nTwo."
    assert stopped.message["content"] == "12"
    assert stopped.completion_tokens == len(tokens_of(chat_of(family), text.removesuffix("more")))
    assert not stopped.unfinished


def test_sampled_calls_and_reasoning_reach_the_agent_apart_from_the_text(tmp_path):
    tokenizer = word_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", 'find(thing="key")'])
    random_model(tmp_path, tokenizer=tokenizer)
    policy = load_policy(tmp_path)
    sampling = SamplingParams(1, 16, policy.chat.stop_ids)
    tool = {
        "type": "function",
        "function": {"name": "find", "parameters": {"properties": {"thing": {"type": "string"}}}},
    }

    def complete(**fields):
        request = ChatRequest(messages=[text_message("user", "Bring the key.")], tools=[tool], **fields)
        turn = encode_request(policy, request, "seed", sampling)
        turn.sampled = tokenizer.encode('<think> hall </think> find(thing="key") <|end|>')
        return decode_completion(policy, request, turn, sampling)

    called = complete()
    assert called.finish_reason == "tool_calls"
    assert called.message["reasoning_content"] == "hall"
    assert calls_in(called.message) == [{"name": "find", "arguments": {"thing": "key"}}]
    assert complete(parameters={"tool_choice": "none"}).message["content"] == 'find(thing="key")'


@pytest.mark.parametrize("family", SPECIAL)
def test_markers_in_text_stay_text(family):
    def encoded(text):
        tools = [function_tool("trim", text, {"properties": {text: {"type": "string", "description": text}}})]
        call = number_calls(tool_call_message([{"name": "trim", "arguments": {"path": text}}]), [])
        result = text_message("tool", text) | {"tool_call_id": "call00000", "name": "trim"}
        messages = [
            text_message("system", text),
            text_message("user", text),
            call,
            result,
            text_message("assistant", text),
            text_message("user", text),
        ]
        return chat.encode(messages, tools)

    chat = chat_of(family)
    markers = "See " + " ".join(chat.tokenizer.get_added_vocab()) + " here."
    assert added_in(encoded(markers)) == added_in(encoded("See nothing."))
    assert markers in chat.tokenizer.decode(encoded(markers))

    imitated = chat.encode_reply(ASKED, text_message("assistant", markers))
    assert chat.parse(imitated, prompt=chat.encode(ASKED)).message["content"].strip() == markers


def test_ordinary_text_is_tokenized_as_the_template_does_even_with_added_tokens():
    tokenizer = tokenizer_of("qwen3")
    tokenizer.add_tokens(["<table>", "assistant", "\n\n"])
    messages = [
        text_message("user", "An assistant, a <table>\n\nand <|im_ é"),
        text_message("assistant", "<think>Why?</think>So."),
        text_message("user", "Go on."),
    ]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)
    assert ChatRenderer(tokenizer, {tokenizer.eos_token_id}).encode(messages) == expected["input_ids"]


def test_a_marker_that_is_also_a_piece_of_the_vocabulary_stays_text():
    tokenizer = piece_tokenizer()
    chat = ChatRenderer(tokenizer, {tokenizer.eos_token_id})
    assert chat.encode([text_message("user", "hel<|end|>lo")]).count(tokenizer.eos_token_id) == 1


def test_a_marker_in_text_gains_no_space_from_a_sentencepiece_tokenizer():
    core = Tokenizer(models.BPE({piece: n for n, piece in enumerate("▁\n<>/sab")}, []))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    template = "{{ messages[0].content }}</s>"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=template)
    tokens = ChatRenderer(tokenizer, {tokenizer.eos_token_id}).encode([text_message("user", "a</s>b")])
    assert tokenizer.convert_ids_to_tokens(tokens) == [*"▁a</s>b", "</s>"]


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("family", SPECIAL)
def test_an_imitated_reply_is_read_back_as_a_finished_answer(family, thinking):
    chat = chat_of(family, thinking)
    prompt = chat.encode(ASKED)
    for reasoning in ("", "Add them."):
        tokens = chat.encode_reply(ASKED, text_message("assistant", "12") | {"reasoning_content": reasoning})
        reply = chat.parse(tokens, prompt=prompt)
        assert reply.message["content"].strip() == "12"
        assert not reply.unclosed
        assert reply.message.get("reasoning_content", "") == (reasoning if chat.reasons else "")


@pytest.mark.parametrize("asked_by_the_call", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "deepseek_r1_distill", "gemma4_v10"])
def test_a_corrected_answer_is_trained_after_the_reasoning_and_without_it(family, asked_by_the_call):
    chat = chat_of(family, not asked_by_the_call)
    reply = text_message("assistant", "12") | {"reasoning_content": "Add them."}
    turn = answer_turn(chat, ASKED, reply, (), True if asked_by_the_call else None)
    assert "Add them." in chat.tokenizer.decode(turn.context)
    assert "Add" not in chat.tokenizer.decode(turn.sampled)
    prompt = chat.encode(ASKED, thinking=True)
    assert chat.parse(turn.tokens[len(prompt) :], prompt=prompt).message["content"].strip() == "12"


def test_a_call_is_imitated_without_its_reasoning_when_thinking_is_off():
    chat = chat_of("qwen3")
    reply = number_calls(tool_call_message([CALL], "<think>It is too long.</think>"), [])
    assert chat.parse(chat.encode_reply(ASKED, reply, TOOLS), TOOLS).message == tool_call_message([CALL])


def test_which_models_reason_with_thinking_off():
    assert {family for family in SPECIAL if chat_of(family).reasons} == {
        "deepseek_r1_distill",
        "gptoss",
        "qwen3_thinking_2507",
    }


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "gemma4_v10", "deepseekv3_v5", "mistral_medium_3_5"])
def test_a_templates_default_is_the_latest_trained_prompt(family):
    tokenizer = tokenizer_of(family)
    prompts = []
    for thinking in (False, True, False):  # each starts from the one before, as from a published model
        prompts.append(ChatRenderer(tokenizer, {tokenizer.eos_token_id}, thinking).encode(ASKED))
        assert tokenizer.apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"] == prompts[-1]
    assert prompts[0] == prompts[2] != prompts[1]


@pytest.mark.parametrize("thinking", [False, True])
def test_the_exported_tokenizer_gives_the_trained_prompt_and_a_caller_may_ask_for_the_other(tmp_path, thinking):
    random_model(tmp_path / "base", tokenizer=tokenizer_of("qwen3"))
    policy = load_policy(tmp_path / "base", thinking=thinking)
    (tmp_path / "published").mkdir()
    policy.export(tmp_path / "published")

    def prompt(folder, **variables):
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / folder)
        return tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, **variables)["input_ids"]

    assert prompt("published") == policy.chat.encode(ASKED) == prompt("base", enable_thinking=thinking)
    assert prompt("published", enable_thinking=not thinking) == prompt("base", enable_thinking=not thinking)


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({}, None),
        ({"reasoning_effort": "low"}, True),
        ({"reasoning_effort": "minimal"}, False),
        ({"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "high"}, False),
    ],
)
@pytest.mark.parametrize("of_the_run", [False, True])
def test_an_agents_request_for_thinking_wins_over_the_runs(parameters, expected, of_the_run):
    _, (request,) = read_request({"messages": ASKED} | parameters, again=False)
    policy = SimpleNamespace(chat=chat_of("qwen3", of_the_run), context_limit=None)
    turn = encode_request(policy, request, "seed", SamplingParams(0, 8, policy.chat.stop_ids))
    assert turn.context == chat_of("qwen3", of_the_run if expected is None else expected).encode(ASKED)
