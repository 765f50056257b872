"""An outside or a local model as a judge."""

from collections.abc import Callable

from evomesh.chat.openai_client import OpenAIClient
from evomesh.core.run_config import RunConfig
from evomesh.core.settings import Settings
from evomesh.rollout.callers import run_with_server
from evomesh.rollout.judge.judge import JudgeModel
from evomesh.rollout.judge.prompt import LOCAL_REASON_CHARACTERS

_LOCAL_CONCURRENCY = 32
_LOCAL_MAX_TOKENS = 4096  # each question has a lower limit of its own


def outside_judge(client: OpenAIClient, concurrency: int, check_cancelled: Callable[[], None]) -> JudgeModel:
    return JudgeModel(
        client.name, lambda callers, loop: run_with_server(client, callers, loop, 0, None, check_cancelled), concurrency
    )


def local_judge(settings: Settings, name: str, config: RunConfig, check_cancelled: Callable[[], None]) -> JudgeModel:
    # Only a local judge needs torch.
    from evomesh.model.loading import load_base
    from evomesh.model.policy import Policy
    from evomesh.rollout.batcher import run_with_sampler

    policy = Policy(load_base(settings, name, None, config, check_cancelled), config, trains=False)
    return JudgeModel(
        name,
        lambda callers, loop: run_with_sampler(policy, callers, loop, 0, _LOCAL_MAX_TOKENS, check_cancelled),
        _LOCAL_CONCURRENCY,
        LOCAL_REASON_CHARACTERS,
    )
