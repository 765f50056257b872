"""Types that several events share."""

from datetime import datetime
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, ConfigDict, StringConstraints

from evomesh.clock import as_utc
from evomesh.validation import Strict


def _parse_time(value: Any) -> Any:
    return datetime.fromisoformat(value) if isinstance(value, str) else value


def _to_utc(moment: datetime) -> datetime:
    try:
        return as_utc(moment)
    except OverflowError as error:
        raise ValueError("the time is out of range") from error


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
