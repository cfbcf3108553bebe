"""Image files as model inputs."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.files import StrPath, file_sha256, read_error
from planc.data.cache import DecodeCache
from planc.data.reader import SampleReader
from planc.data.sketches import THUMBNAIL_SIDE, sketch_arrays
from planc.formats.data import Preprocess, preset
from planc.runtime.feeds import InputSizes, resolve_shapes, shape_text
from planc.runtime.session import InputSpec

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
MAX_PIXELS = 2**27
CHANNEL_COUNTS = (1, 3)
THUMBNAIL_SIZE = (THUMBNAIL_SIDE, THUMBNAIL_SIDE)
Box = tuple[float, float, float, float]


def read_image(path: StrPath, min_size: tuple[int, int] | None = None) -> Image.Image:
    """Return the image upright, in 8-bit RGB. Transparency is dropped, as training loaders do.

    With `min_size`, a JPEG file is decoded at a reduced size no smaller than that, which is faster.
    """
    with _open_image(path) as file:
        if min_size:
            file.draft(None, min_size)
        image = ImageOps.exif_transpose(file)
        if image.mode[0] in "IF":  # Pillow's own conversion clips at 255.
            image = _eight_bits(image, file, path)
        return image.convert("RGB")


def read_image_size(path: StrPath) -> tuple[int, int]:
    """Return the (width, height) of `read_image(path)` from the file's header."""
    with _open_image(path) as file:
        is_transposed = file.format != "TIFF" and file.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (file.height, file.width) if is_transposed else file.size


@contextmanager
def _open_image(path: StrPath) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as file:
            if file.width * file.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield file
    except Image.DecompressionBombError as error:
        raise InputError(path, f"is larger than the limit of {MAX_PIXELS:,} pixels", "Scale it down.") from error
    except (FileNotFoundError, PermissionError) as error:
        raise read_error(path, error) from error
    except (OSError, ValueError, SyntaxError, TypeError) as error:
        cause = "is not a readable image: it is damaged or of another format"
        raise InputError(path, cause, f"Remove it, or save it as one of {', '.join(FORMATS)}.") from error


def _eight_bits(image: Image.Image, file: Image.Image, path: StrPath) -> Image.Image:
    """Floats run from 0 to 1. Signed and 32-bit integers do not say which value is white."""
    values = np.asarray(image)
    if image.mode.startswith("I;16") or (image.mode == "I" and file.format != "TIFF"):
        return Image.fromarray((values >> 8).astype(np.uint8))
    if image.mode == "F" and values.min() >= 0 and values.max() <= 1:
        return Image.fromarray(np.rint(values * 255).astype(np.uint8))
    cause = f"holds {values.dtype} values from {values.min():g} to {values.max():g}, and does not say which is white"
    raise InputError(path, cause, "Save it with 8 or 16 bits, or as floats from 0 to 1, or pass the values in an .npz.")


def sketch_image(image: Image.Image) -> Array:
    return sketch_arrays([np.asarray(image.resize(THUMBNAIL_SIZE, Image.Resampling.BOX))])


def resized(image: Image.Image, size: tuple[int, int], preprocess: Preprocess, box: Box | None = None) -> Image.Image:
    """The image, or a box in it, at (width, height)."""
    method = Image.Resampling[preprocess.interpolation.upper()]
    if preprocess.antialias:
        return image.resize(size, method, box)
    # Unlike a resize, a transform reads only the pixels around each point.
    return image.transform(size, Image.Transform.EXTENT, box or (0, 0, *image.size), method)


@dataclass(frozen=True)
class Framing:
    """Scales an image to fit a canvas, and centres it on grey. Sizes are (width, height), as in Pillow."""

    image: tuple[int, int]
    canvas: tuple[int, int]
    preprocess: Preprocess = field(default_factory=lambda: preset("yolo"))

    @property
    def fitted(self) -> tuple[int, int]:
        scale = min(self.canvas[0] / self.image[0], self.canvas[1] / self.image[1])
        return max(1, round(self.image[0] * scale)), max(1, round(self.image[1] * scale))

    @property
    def margin(self) -> tuple[int, int]:
        return (self.canvas[0] - self.fitted[0]) // 2, (self.canvas[1] - self.fitted[1]) // 2

    def shrink(self, image: Image.Image) -> Image.Image:
        return resized(image, self.fitted, self.preprocess)

    def draw(self, image: Image.Image) -> Image.Image:
        canvas = Image.new(image.mode, self.canvas, (self.preprocess.pad,) * len(image.getbands()))
        canvas.paste(self.shrink(image), self.margin)
        return canvas


def fit_image(image: Image.Image, size: tuple[int, int], preprocess: Preprocess) -> Image.Image:
    """Bring an image to (width, height)."""
    if image.size == size:
        return image
    if preprocess.resize == "letterbox":
        return Framing(image.size, size, preprocess).draw(image)
    if preprocess.resize == "stretch":
        return resized(image, size, preprocess)
    return resized(image, size, preprocess, compute_crop_box(image.size, size, preprocess))


def compute_crop_box(image_size: tuple[int, int], input_size: tuple[int, int], preprocess: Preprocess) -> Box:
    """Return the region of an image that a centre crop keeps. Sizes are (width, height)."""
    zoom = min(image_size[0] / input_size[0], image_size[1] / input_size[1]) * preprocess.crop_fraction
    left, top = (max(side - zoom * input_side, 0) / 2 for side, input_side in zip(image_size, input_size, strict=True))
    return left, top, image_size[0] - left, image_size[1] - top


@dataclass(frozen=True)
class ImageInput:
    """A model input that takes images, and the way there from a file."""

    spec: InputSpec
    preprocess: Preprocess
    size: tuple[int, int]
    channels: int
    channels_last: bool

    @property
    def settings(self) -> str:
        """The size and preprocessing, as part of a fingerprint."""
        # Locks that hold this hash for the preset "yolo" were written before it had a key for antialiasing.
        return f"{self.size} {self.preprocess.model_dump_json(exclude_defaults=True, exclude={'antialias'})}"

    def load(self, path: Path) -> Array:
        return self.prepare(read_image(path))

    def prepare(self, image: Image.Image) -> Array:
        return self.normalize(self.fit(image))

    def fit(self, image: Image.Image) -> Array:
        """Return the 8-bit pixels at the input's size, in HWC layout."""
        image = fit_image(image.convert("L") if self.channels == 1 else image, self.size, self.preprocess)
        return np.atleast_3d(np.asarray(image))

    def normalize(self, pixels: Array) -> Array:
        pixels = pixels.astype(np.float32)
        if self.preprocess.channels == "bgr":
            pixels = pixels[..., ::-1]
        mean, std = (np.array(values, np.float32) for values in (self.preprocess.mean, self.preprocess.std))
        values = ((pixels * np.float32(self.preprocess.scale) - mean) / std).astype(self.spec.dtype)
        return values if self.channels_last else values.transpose(2, 0, 1)


def image_input(inputs: Sequence[InputSpec], shapes: InputSizes, preprocess: Preprocess, place: Path) -> ImageInput:
    """Read the size and layout off the model, and refuse a model that images cannot feed."""
    use_arrays = "Save the inputs with numpy.savez, keyed by input name, and pass that file."
    if len(inputs) != 1:
        names = ", ".join(repr(spec.name) for spec in inputs)
        raise InputError(place, f"holds images, but the model takes {len(inputs)} inputs: {names}", use_arrays)
    spec = inputs[0]
    shape = resolve_shapes(inputs, shapes)[spec.name]
    if len(shape) != 4 or 0 in shape[1:] or not {shape[1], shape[3]} & set(CHANNEL_COUNTS):
        cause = f"holds images, but {spec.name!r} takes {shape_text(spec.shape)}, which is neither NCHW nor NHWC"
        raise InputError(place, cause, use_arrays)
    channels_last = shape[1] not in CHANNEL_COUNTS
    channels, height, width = (shape[3], shape[1], shape[2]) if channels_last else shape[1:]
    if height * width > MAX_PIXELS:
        raise InputError(spec.name, f"is larger than the limit of {MAX_PIXELS:,} pixels", "Pass a smaller --shape.")
    for key, values in (("mean", preprocess.mean), ("std", preprocess.std)):
        if len(values) not in (1, channels):
            cause = f"has {len(values)} values, but {spec.name!r} takes {channels} channel(s)"
            raise InputError(f"preprocess.{key}", cause, "Give one value, or one for each channel.")
    unchanged = preprocess.scale == 1 and set(preprocess.mean) == {0} and set(preprocess.std) == {1}
    if spec.dtype.kind in "biu" and not (unchanged and np.can_cast(np.uint8, spec.dtype)):
        cause = f"{spec.name!r} takes {spec.dtype}, which cannot hold these pixel values"
        raise InputError("preprocess", cause, 'Use "raw" for a model that takes pixels of 0 to 255, or pass an .npz.')
    return ImageInput(spec, preprocess, (width, height), channels, channels_last)


@dataclass(frozen=True)
class ImageFiles(SampleReader):
    """Images that are decoded when they are read."""

    files: Sequence[Path]
    target: ImageInput
    cache: DecodeCache | None = None

    def __len__(self) -> int:
        return len(self.files)

    def read(self, rows: Array) -> dict[str, Array]:
        images = (self.cache.load(row, self._decode) if self.cache else self._decode(row) for row in rows.tolist())
        return {self.target.spec.name: np.ascontiguousarray([self.target.normalize(pixels) for pixels in images])}

    def sketch(self, rows: Array) -> Array:
        return np.array([sketch_image(read_image(self.files[row], THUMBNAIL_SIZE)) for row in rows])

    def cached(self) -> "ImageFiles":
        return self if self.cache else replace(self, cache=DecodeCache())

    def _decode(self, row: int) -> Array:
        return self.target.fit(read_image(self.files[row]))

    def content(self, row: int) -> bytes:
        """The file and its preprocessing. Decoded pixels would differ between JPEG libraries."""
        return f"{file_sha256(self.files[row])} {self.target.settings}".encode()

    def name(self, row: int) -> str:
        return str(self.files[row])
