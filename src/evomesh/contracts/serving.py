"""Requests from the coordinator to the inference servers."""

from pydantic import BaseModel

from evomesh.contracts.events.topics import INFERENCE
from evomesh.contracts.method import Method
from evomesh.contracts.workers import ChatReply
from evomesh.core.completions import ChatRequest, SamplingOptions
from evomesh.core.run_config import RunConfig

# Tells every server that a client has hung up. The body is the call's id. If it is lost, the call expires.
CANCEL_CHAT_SUBJECT = "evomesh.rpc.servers.cancel"
WEIGHTS_GONE = "weights_gone"  # the code of a call whose checkpoint has been replaced since it was looked up


class ServedModel(BaseModel):
    """The model that is to answer a chat request."""

    run_id: str
    base_model: str
    revision: str | None
    weights: str | None
    config: RunConfig


class ChatCall(BaseModel):
    """A chat request to a run's stored model."""

    id: str
    model: ServedModel
    request: ChatRequest
    options: SamplingOptions
    seed: str
    stream: bool
    with_tokens: bool = False


class ServerReply(ChatReply):
    address: str  # where to poll on, with `service=inference_at(address)`


ANSWER_CHAT = Method[ChatCall, ServerReply](INFERENCE, "chat")
