"""Types that several events share."""

from typing import Annotated, Any, ClassVar

from pydantic import ConfigDict, StringConstraints

from evomesh.core.validation import StrictModel

Label = Annotated[str, StringConstraints(max_length=500)]
Metrics = dict[str, float]


class Payload(StrictModel):
    """The body of an event. By default it is a request: an unknown key is a mistake."""

    subject: ClassVar[str]

    def as_sent(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True, by_alias=True)


class Report(Payload):
    """Says what happened. Other systems send these too, with keys of their own."""

    model_config = ConfigDict(extra="allow")


class Observation(Report):
    """Any object will do."""
