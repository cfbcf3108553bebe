"""The file that `planc profile` writes: measured times of a model at many widths."""

import json
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from planc.formats.documents import Document
from planc.formats.lock import Sha256
from planc.formats.plan import TargetName


class Measurement(Document):
    share: Annotated[float, Field(gt=0, le=1e6)]
    """Its time as a share of the whole model's, measured side by side."""
    work: dict[str, Annotated[float, Field(ge=0, le=1e30)]]
    """How much of each kind of work this pruning has."""


class Profile(Document):
    """One model's latency on one device. With it, a latency budget compiles the same on every machine."""

    model_config = ConfigDict(title="planc profile", protected_namespaces=())

    format: Literal["planc-profile"]
    version: Literal[1]
    model_sha256: Sha256
    shapes: dict[str, list[int]]
    device: str
    target: TargetName | None = None
    """Absent in the profiles of version 0.2, where `provider` and `device` imply it."""
    provider: str
    threads: int
    milliseconds: Annotated[float, Field(gt=0)]
    """The median time of the whole model."""
    measurements: Annotated[list[Measurement], Field(min_length=1, max_length=4096)]
    """The first is the whole model."""
    layers: dict[str, Annotated[list[Annotated[float, Field(ge=0)]], Field(min_length=2, max_length=2)]] = Field(
        default={}
    )
    """Each layer's milliseconds in float and in int8, for a plan that cuts more than channels."""

    def text(self) -> str:
        fields = [
            f"  {json.dumps(key)}: {json.dumps(value)}"
            for key, value in self.model_dump(exclude={"measurements"}).items()
        ]
        rows = ",\n".join(f"    {measurement.model_dump_json()}" for measurement in self.measurements)
        return "{\n" + ",\n".join([*fields, f'  "measurements": [\n{rows}\n  ]']) + "\n}\n"
