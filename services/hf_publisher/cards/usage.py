"""The part of a model's card that shows how to load it."""

from evomesh.chat.plain_tools import without_tools
from evomesh.core.tasks import CONSTRAINTS
from evomesh.data.trajectories.trajectory import Trajectory
from hf_publisher.cards.markdown import code_block
from hf_publisher.cards.runtimes import ExampleRequest
from hf_publisher.cards.trained_run import CardRepository, TrainedRun, has_adapter

_USAGE = """\
from {library} import {loader}
from transformers import AutoTokenizer{quantization_class}

repository = {repository}
tokenizer = AutoTokenizer.from_pretrained(repository)
{load_model}

messages = {messages}
options = dict({tools}add_generation_prompt=True, enable_thinking={thinking}, return_tensors="pt")
inputs = tokenizer.apply_chat_template(messages, **options).to(model.device)
output = model.generate(**inputs, max_new_tokens={max_new_tokens}, {stops}do_sample=False, repetition_penalty=1.0)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""
_LOAD = 'model = {loader}.from_pretrained(repository, dtype="{dtype}")'
_LOAD_QUANTIZED = """\
quantization = {quantization}
model = {loader}.from_pretrained(repository, dtype="{dtype}", quantization_config=quantization)"""
# The base model is loaded as it was for training, or the scores would not hold.
_NF4 = 'BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)'
_DEQUANTIZE = {"mxfp4": "Mxfp4Config(dequantize=True)", "fp8": "FineGrainedFP8Config(dequantize=True)"}


def example_request(trained: TrainedRun, example: Trajectory) -> ExampleRequest:
    prompt = example.messages[: example.prompt_length]
    constraints = example.metadata.get(CONSTRAINTS, ())
    # Of several turns, it is not recorded which had a constraint.
    constraint = constraints[0] if constraints and len(example.reply_indices()) == 1 else {}
    if example.tools and trained.setup.plain_tools:
        return ExampleRequest(without_tools(prompt, example.tools), [], constraint.get("response_format"))
    return ExampleRequest(prompt, example.tools, constraint.get("response_format"), constraint.get("tool_choice"))


def usage_section(trained: TrainedRun, repository: CardRepository, example: ExampleRequest) -> list[str]:
    run = trained.run
    is_adapter = has_adapter(run.config)
    loader = "AutoPeftModelForCausalLM" if is_adapter else "AutoModelForCausalLM"
    quantization = _quantization(trained)
    load_model = _LOAD_QUANTIZED if quantization else _LOAD
    # An adapter's base is loaded as it was for its scores. A full model stays in fp32, as bf16 would round its update.
    precision = trained.setup.precision or "float32"
    dtype = precision if is_adapter else "float32"
    stop_ids = trained.setup.stop_ids  # peft takes the base model's, which may lack some
    snippet = _USAGE.format(
        library="peft" if is_adapter else "transformers",
        loader=loader,
        quantization_class=f", {quantization.partition('(')[0]}" if quantization else "",
        load_model=load_model.format(loader=loader, dtype=dtype, quantization=quantization),
        repository=f'"{repository.id}"' if repository.loads_by_id else '"."  # this folder',
        messages="[\n" + "".join(f"    {message!r},\n" for message in example.messages) + "]",
        tools=f"tools={example.tools!r}, " if example.tools else "",
        stops=f"eos_token_id={stop_ids}, " if stop_ids else "",
        thinking=run.config.thinking,
        max_new_tokens=trained.setup.max_new_tokens,
    )

    paragraphs = ["## Use"]
    task = "your input" if run.publish == "model" else "a held-out task"
    if trained.single_turn:
        paragraphs.append(f"This answers {task}, under the prompt that the model was trained with.")
    else:
        paragraphs.append(
            f"This plays the first turn of {task}, under the prompt that the model was trained with. "
            "For the next turn, add its reply and the environment's answer."
        )
    if dtype != precision:
        paragraphs.append(f"The scores were computed in `{precision}`, so a few replies may differ in `{dtype}`.")
    if run.config.load_in_4bit:
        paragraphs.append("The scores are those of the adapter on the base model in 4 bits, which needs bitsandbytes.")
    if is_adapter and not trained.setup.revision:
        paragraphs.append(
            f"`{run.base_model}` was a folder on the trainer's machine. Put that model under this name beside you."
        )
    return [*paragraphs, code_block("python", snippet)]


def _quantization(trained: TrainedRun) -> str | None:
    """The code for the quantisation config of an adapter's base model, if it needs one."""
    config = trained.run.config
    if config.load_in_4bit:
        return _NF4
    return _DEQUANTIZE.get(trained.setup.dequantized_from or "") if has_adapter(config) else None
