"""One episode, played by the run's model: in an environment here, or by an agent on a runner."""

from dataclasses import dataclass, field

from evomesh.core.completions import CONTEXT_FULL, ChatModel, ChatRequest, ChatRequestError, Completion
from evomesh.core.messages import Message
from evomesh.envs.agent_env import Runners
from evomesh.model.completions import TEMPLATE_REFUSES
from evomesh.model.sampling import Turn
from evomesh.rollout.agent_episode_runner import AgentEpisodeRunner
from evomesh.rollout.episode_runner import CannotGoOn, EpisodeRunner
from evomesh.rollout.transcript import Transcript


@dataclass(kw_only=True)
class Rollout(Transcript):
    sample: int
    seed: str
    turns: list[Turn] = field(default_factory=list)  # none with an outside model
    replies: int = 0
    cut_off: int = 0  # replies that reached max_new_tokens
    unclosed: int = 0  # replies that the model ended itself, with their reasoning still open

    def unplayed(self) -> "Rollout":
        return Rollout(self.environment, self.task, sample=self.sample, seed=self.seed)

    async def play(self, referee: EpisodeRunner, runners: Runners | None, horizon: int, model: ChatModel) -> None:
        async def seeded(question: ChatRequest, seed: str) -> Completion:
            return await model(question, f"{self.seed}/{seed}")

        async def reply() -> Message:
            try:
                answer = await seeded(ChatRequest(messages=self.messages, tools=self.tools), str(self.replies))
            except ChatRequestError as error:
                if error.refusal.code == CONTEXT_FULL:
                    raise CannotGoOn("context_full") from error
                if error.refusal.code == TEMPLATE_REFUSES and self.replies:  # such as two calls at once
                    raise CannotGoOn("invalid_action") from error
                raise
            self._keep(answer)
            self.unfinished = answer.unfinished
            return answer.message

        if isinstance(referee, AgentEpisodeRunner):
            assert runners
            for answer in await referee.oversee(self, runners, seeded, horizon):
                self._keep(answer)
        else:
            await referee.play(self, reply, horizon)

    def _keep(self, answer: Completion) -> None:
        self.turns += filter(None, [answer.tokens])
        self.replies += 1
        self.cut_off += answer.cut_off
        self.unclosed += answer.unclosed and not answer.cut_off
