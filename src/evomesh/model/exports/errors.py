"""The error of a model that another runtime would not compute or prompt as transformers does."""

from evomesh.core.errors import Invalid


class NotExportable(Invalid):
    """Its message is a clause about the model, such as "its activation is relu"."""
