"""The lock's section for a transformer that runs on fewer tokens."""

from typing import Annotated

from pydantic import Field

from planc.formats.documents import Document


class Tokens(Document):
    kept: dict[str, Annotated[float, Field(gt=0, lt=1)]]
    """The layer before which tokens go → the share of those that arrive there that stays."""
    confirmed_length: Annotated[int, Field(ge=1)] | None = None
    """With dynamic axes: the tokens of the smallest sample. No shorter sequence is merged down to fewer tokens than
    that sample."""

    def text(self) -> str:
        return f"fewer tokens before {len(self.kept)} layers"
