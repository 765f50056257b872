"""Declaring a request between processes once, for both its caller and its server."""

from functools import cached_property
from typing import Any, Generic, TypeVar, get_args

from pydantic import BaseModel, TypeAdapter

Request = TypeVar("Request", bound=BaseModel)
Reply = TypeVar("Reply")


class Method(Generic[Request, Reply]):
    """Declared as in `GET_RUN = Method[RunRef, RunRecord](COORDINATOR, "record")`."""

    __orig_class__: Any  # Python sets it to the class with its type arguments

    def __init__(self, service: str, name: str) -> None:
        self.service = service
        self.name = name

    @cached_property
    def request_model(self) -> type[Request]:
        model: type[Request] = get_args(self.__orig_class__)[0]
        return model

    @cached_property
    def reply_adapter(self) -> TypeAdapter[Reply]:
        return TypeAdapter(get_args(self.__orig_class__)[1])
