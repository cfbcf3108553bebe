"""What a search by measured time found."""

from planc.formats.documents import Document


class Point(Document):
    """One model that was built and measured."""

    name: str
    cuts: str
    """What it lost, in words."""
    speedup: float
    milliseconds: float
    drop: float | None
    interval: tuple[float, float] | None = None
    upper_bound: float | None = None
    """The true drop is below this, with the plan's confidence."""


class Search(Document):
    threads: int
    provider: str
    original_milliseconds: float
    predicted: bool = False
    """Whether the times are predictions, as from a profile, and were not measured on the target."""
    chosen: str | None = None
    """The name of the point that this lock describes."""
    points: list[Point]
    plain_int8: Point | None = None
    """ONNX Runtime's own quantizer on the same model and samples."""
