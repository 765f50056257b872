"""Types that several events share."""

from datetime import datetime
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, StringConstraints

from evomesh.clock import as_utc
from evomesh.validation import Strict


def _parse_time(value: Any) -> Any:
    return datetime.fromisoformat(value) if isinstance(value, str) else value


def _to_utc(moment: datetime) -> datetime:
    try:
        return as_utc(moment)
    except OverflowError as error:
        raise ValueError("the time is out of range") from error


_WORD = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"

RunId = Annotated[
    str,
    StringConstraints(pattern=r"^[A-Za-z0-9_-]{1,100}$"),
    Field(description="1 to 100 ASCII letters, digits, `_` and `-`."),
]
EnvironmentName = Annotated[
    str, StringConstraints(pattern=f"^{_WORD}$"), Field(description="An environment that the workers have.")
]
ModelName = Annotated[
    str,
    StringConstraints(pattern=f"^{_WORD}(/{_WORD})?$"),
    Field(description="A model on the Hugging Face Hub, or the operator's alias for a local one. Never a path."),
]
ArtifactKey = Annotated[
    str,
    StringConstraints(pattern=f"^{_WORD}(/{_WORD})*$", max_length=500),
    Field(description="A key inside the artifact store."),
]
Label = Annotated[str, StringConstraints(max_length=500)]
Time = Annotated[datetime, BeforeValidator(_parse_time), AfterValidator(_to_utc)]
Metrics = dict[str, float]


class Payload(Strict):
    """The body of an event. By default it is a request: an unknown key is a mistake."""

    subject: ClassVar[str]

    def as_sent(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True, by_alias=True)


class Report(Payload):
    """Says what happened. Other systems send these too, with keys of their own."""

    model_config = ConfigDict(extra="allow")
