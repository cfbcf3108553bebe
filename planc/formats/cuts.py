"""The lock's sections for the cuts other than channels."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from planc.formats.documents import Document
from planc.formats.plan import TargetName

Portion = Annotated[float, Field(gt=0, le=1)]
SchemeName = Literal[TargetName, "planc-0.2"]
FloatReason = Literal["keep_float", "sensitive", "no_gain"]
BaselineMethod = Literal["minmax", "percentile", "entropy", "dynamic"]


class Resampling(Document):
    """A map and all that follows from it get fewer positions."""

    at: str
    """The tensor that shrinks."""
    crop: Portion = 1.0
    """The share of each side, around the centre, that is looked at."""
    height: Portion
    width: Portion
    """The new sizes, as shares of the old."""
    until: str | None = None
    """A tensor that gets its size back, although what follows could do without."""
    confirmed_size: tuple[Annotated[int, Field(ge=1)], Annotated[int, Field(ge=1)]] | None = None
    """With dynamic axes: the height and width of `at` for the smallest sample. No smaller input is resampled to a
    lower resolution than that sample."""

    def text(self) -> str:
        sides = f"{self.height:.0%}" if self.height == self.width else f"{self.height:.0%} × {self.width:.0%}"
        cropped = f" from the central {self.crop:.0%}" if self.crop < 1 else ""
        return f"{sides} of the resolution{cropped} at {self.at}" + (f" until {self.until}" if self.until else "")


class Int8(Document):
    scheme: SchemeName = "onnxruntime-x86"
    """The target whose quantization scheme is written. A stored section without this field means "planc-0.2"."""
    activations: Literal["static", "dynamic"]
    """For matrix products: whether the range of their input is calibrated, or computed for each row at run time."""
    static: list[str] = Field(default=[])
    """The matrix products with a calibrated range although `activations` is "dynamic"."""
    smoothed: list[str] = Field(default=[])
    """The matrix products whose weights absorb the outlier channels of their input."""
    products_as_convolutions: bool = False
    """Whether matrix products over tokens or positions are written as 1×1 convolutions."""
    lstm_scales: Literal["channel", "tensor"] = "channel"
    """Whether an LSTM's recurrent weight has a scale for each output channel, or one, which is faster."""
    floats: list[str] = Field(default=[])
    """The layers that stay float."""
    reasons: dict[str, FloatReason] = Field(default={})
    """Why each of `floats` stays float."""
    refit: bool = False
    """Whether the layers were refitted to their quantized inputs."""
    baseline: BaselineMethod | None = None
    """If set, ONNX Runtime's quantizer writes the model, with this calibration method."""

    def text(self) -> str:
        name = f"int8 by ONNX Runtime's quantizer ({self.baseline})" if self.baseline else "int8"
        return name + (f" in all but {len(self.floats)} layer{'s' * (len(self.floats) > 1)}" if self.floats else "")


def _migrate_section(section: object) -> object:
    return {"scheme": "planc-0.2", **section} if isinstance(section, dict) else section


StoredInt8 = Annotated[Int8, BeforeValidator(_migrate_section)]
"""The section as a lock holds it. planc 0.2 had one scheme and did not record it."""
