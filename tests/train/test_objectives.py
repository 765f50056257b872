"""The losses and gradients of DPO, KTO and distillation, against TRL's on the same batch."""

from contextlib import closing, contextmanager
from dataclasses import replace
from random import Random
from uuid import uuid4

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from evomesh.core.run_config import RunConfig
from evomesh.data.trajectories.offline import OfflineExample
from evomesh.data.trajectories.trajectory import Trajectory
from evomesh.envs.fetch import Fetch
from evomesh.model.sampling import Turn
from evomesh.rollout.mixture import EnvironmentMixture
from evomesh.train.algorithms import make_algorithm
from evomesh.train.base import StepBatch
from evomesh.train.context import RunContext
from evomesh.train.imitation import turns_to_imitate
from evomesh.train.learner import Example
from evomesh.train.objectives import rated_likelihood
from evomesh.train.teacher import Teacher, TeacherModel
from tests.support.models import load_policy, random_model

ROWS = [
    ("find key", "go hall", "take key take key"),
    ("go kitchen find", "take key go hall find", "seek"),
    ("take", "seek seek", "go"),
    ("go go go", "find", "take hall"),
]


def user(text):
    return [{"role": "user", "content": text}]


def assistant(text):
    return [{"role": "assistant", "content": text}]


def episode(prompt, reply):
    return Trajectory(id=uuid4(), task_id=prompt, messages=user(prompt) + assistant(reply), prompt_length=1)


@contextmanager
def moved_trainer(folder, examples=(), *, sign=1, source=None, **settings):
    """One whose weights have moved from the start, and are saved in `moved`. It notes its unclipped gradients."""
    random_model(folder / "start")
    settings |= {"tune": "all"}
    policy = load_policy(folder / "start", **settings)
    torch.manual_seed(1)
    policy.set_weights({name: each + sign * 0.03 * torch.randn_like(each) for name, each in policy.parameters.items()})
    policy.save(folder / "moved")
    config = RunConfig(**settings)
    with closing(EnvironmentMixture({"fetch": source or Fetch()}, config)) as mixture:
        context = RunContext(policy, mixture, config, demonstrations=examples)
        if config.teacher:
            context.teacher = Teacher(TeacherModel(None), context, context.cache)
        trainer = make_algorithm(context)
        trainer.gradients = {}
        step_optimizer = trainer.learner._step_optimizer

        def note_gradients(*arguments):
            trainer.gradients = {name: parameter.grad.clone() for name, parameter in policy.parameters.items()}
            return step_optimizer(*arguments)

        trainer.learner._step_optimizer = note_gradients
        yield trainer


def our_update(trainer, examples):
    def turns(side):
        return side and turns_to_imitate(trainer.policy, side)

    demonstrations = [OfflineExample(turns(example.good), turns(example.bad)) for example in examples]
    return trainer.update(StepBatch(1, is_offline=True, demonstrations=demonstrations))


def trl_update(name, folder, rows, **arguments):
    import trl
    from datasets import Dataset

    config = getattr(trl, f"{name}Config")(
        "out",
        use_cpu=True,
        bf16=False,
        report_to="none",
        gradient_checkpointing=False,
        per_device_train_batch_size=len(rows),
        **arguments,
    )
    trainer = getattr(trl, f"{name}Trainer")(
        model=AutoModelForCausalLM.from_pretrained(folder / "moved"),
        ref_model=AutoModelForCausalLM.from_pretrained(folder / "start"),
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(folder / "start"),
    )
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    order = [row["prompt"][0]["content"] for row in trainer.train_dataset]
    return loss.item(), {name: parameter.grad for name, parameter in trainer.model.named_parameters()}, order


@pytest.mark.slow
@pytest.mark.parametrize("chunk_nodes", [1000, 12], ids=["one chunk", "a chunk for each reply"])
def test_dpo_equals_trls(tmp_path, chunk_nodes):
    pairs = [OfflineExample(episode(prompt, good), episode(prompt, bad)) for prompt, good, bad in ROWS]
    with moved_trainer(tmp_path, algorithm="dpo", beta=0.3, trajectories_from="logs") as trainer:
        trainer.policy.engine.limits = replace(trainer.policy.engine.limits, chunk_nodes=chunk_nodes)
        metrics = our_update(trainer, pairs)
    rows = [
        {"prompt": user(prompt), "chosen": assistant(good), "rejected": assistant(bad)} for prompt, good, bad in ROWS
    ]
    loss, gradients, _ = trl_update("DPO", tmp_path, rows, beta=0.3)

    assert abs(loss - 0.6931) > 0.01, "the weights have moved enough to matter"
    assert metrics["loss"] == pytest.approx(loss, abs=1e-5)
    torch.testing.assert_close(trainer.gradients, gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.slow
def test_kto_equals_trls_with_the_rarer_rating_weighted_up(tmp_path):
    labels = [True, True, False, True]
    episodes = [episode(prompt, reply) for prompt, reply, _ in ROWS]
    rated = [
        OfflineExample(each) if label else OfflineExample(bad=each)
        for each, label in zip(episodes, labels, strict=True)
    ]
    rows = [
        {"prompt": user(prompt), "completion": assistant(reply), "label": label}
        for (prompt, reply, _), label in zip(ROWS, labels, strict=True)
    ]
    estimates = []
    for sign in (1, -1):
        folder = tmp_path / str(sign)
        with moved_trainer(folder, rated, sign=sign, algorithm="kto", beta=0.3, trajectories_from="logs") as trainer:
            loss, gradients, order = trl_update("KTO", folder, rows, beta=0.3, undesirable_weight=3.0)
            # TRL shuffles the rows, and the KL term depends on their order.
            metrics = our_update(trainer, sorted(rated, key=lambda each: order.index(each.sides[0].task_id)))
        assert metrics["loss"] == pytest.approx(loss, abs=1e-5)
        torch.testing.assert_close(trainer.gradients, gradients, atol=1e-5, rtol=1e-3)
        estimates.append(metrics["kl"])
    assert max(estimates) > 0.01, "the KL term was put to the test"


SELF_TAUGHT = {"algorithm": "distill", "teacher": "self", "teacher_hint": "go {room}"}


def token_logprobs(model, context, sampled):
    logprobs = model(torch.tensor([context + sampled])).logits[0, len(context) - 1 : -1].log_softmax(-1)
    return logprobs.gather(1, torch.tensor(sampled)[:, None])[:, 0]


def test_distillation_pushes_each_sampled_token_towards_the_hinted_teacher(tmp_path):
    with moved_trainer(tmp_path, batch_size=2, group_size=2, horizon=2, **SELF_TAUGHT) as trainer:
        batch = trainer.collect(1)
        trainer.assign_advantages(batch)
        metrics = trainer.update(batch)

    student, teacher = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("moved", "start"))
    terms = []
    gaps = []
    for played in batch.episodes:
        for turn, index in zip(played.turns, played.reply_indices(), strict=True):
            *earlier, last = played.messages[:index]
            hinted = [*earlier, last | {"content": f"{last['content']}\n\ngo {played.task.data['room']}"}]
            own = token_logprobs(student, turn.context, turn.sampled)
            gaps.append((own - token_logprobs(teacher, trainer.policy.chat.encode(hinted), turn.sampled)).detach())
            terms.append(gaps[-1] * own)
    torch.cat(terms).mean().backward()

    assert metrics["teacher_kl"] == pytest.approx(torch.cat(gaps).mean().item(), abs=1e-4)
    expected = {name: parameter.grad for name, parameter in student.named_parameters()}
    torch.testing.assert_close(trainer.gradients, expected, atol=1e-5, rtol=1e-3)


@pytest.mark.slow
def test_distillation_has_the_loss_and_gradient_of_trls_reverse_kl_in_expectation(tmp_path):
    from trl.experimental.gkd import GKDTrainer

    context = [1, 5, 9, 7]
    with moved_trainer(tmp_path, **SELF_TAUGHT) as trainer:
        student, teacher = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("moved", "start"))
        student_logits = student(torch.tensor([context])).logits[:, -1:]
        teacher_logits = teacher(torch.tensor([context])).logits[:, -1:].detach()
        expected = GKDTrainer.generalized_jsd_loss(student_logits, teacher_logits, beta=1.0)
        expected.backward()

        loss = 0.0
        for token, probability in enumerate(student_logits.softmax(-1).flatten().tolist()):
            teacher_T = teacher_logits.log_softmax(-1).flatten()[token : token + 1]
            example = Example(Turn(context, Random(0), [token]), 0.0, teacher_T=teacher_T)
            loss += trainer.learner._gradients([example], 1 / probability, 1)["loss"]

    assert loss == pytest.approx(expected.item(), abs=1e-5)
    ours = {name: parameter.grad for name, parameter in trainer.policy.parameters.items()}
    theirs = {name: parameter.grad for name, parameter in student.named_parameters()}
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-3)


def test_the_loss_on_feedback_is_the_cross_entropy_of_the_ratings(tmp_path):
    with moved_trainer(tmp_path, algorithm="feedback") as trainer:
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "moved")
        loss = 0
        demonstrations = []
        for (prompt, *_), rating in zip(ROWS, (1, 0, 0.7, 0), strict=True):
            context = trainer.policy.chat.encode(user(prompt))
            logprobs = model(torch.tensor([context])).logits[0, -1].log_softmax(-1)
            token = logprobs.argmax().item()  # an unlikely bad reply would be left out
            assert logprobs[token].exp() > 0.011
            loss += torch.nn.functional.binary_cross_entropy(logprobs[token].exp(), torch.tensor(float(rating))) / 4
            turns = [Turn(context, Random(0), [token])]
            demonstrations.append(OfflineExample(turns if rating else None, turns if rating < 1 else None, rating))
        loss.backward()
        assert not rated_likelihood([OfflineExample(turns, turns, 0.4)], trainer.context).examples, "it is not imitated"
        metrics = trainer.update(StepBatch(1, is_offline=True, demonstrations=demonstrations))
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    torch.testing.assert_close(trainer.gradients, {name: each.grad for name, each in model.named_parameters()})
