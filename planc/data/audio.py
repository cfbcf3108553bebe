"""Audio files as waveforms, or as the features of a Hugging Face feature extractor."""

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.extras import require_extra
from planc.base.files import file_sha256
from planc.base.notes import note
from planc.data.cache import DecodeCache
from planc.data.model_files import PREPROCESSOR_CONFIG, ModelFiles
from planc.data.reader import SampleReader, stack_samples
from planc.formats.data import MAX_SAMPLE_RATE, DataSpec
from planc.formats.documents import read_json
from planc.runtime.feeds import shape_text

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")
MAX_SECONDS = 30
"""For an input of dynamic length."""
MIN_DECODED_FRACTION = 0.9
TRUNCATED = "is truncated: it ends before its audio stream does"
USE_ARRAYS = "Save the model's inputs as a directory of .npy or .npz files, one for each clip, and pass that."


class AudioFiles(SampleReader):
    """One sample for each file, mixed down to mono and resampled."""

    def __init__(self, path: Path, files: Sequence[Path], spec: DataSpec, model: ModelFiles) -> None:
        require_extra("soundfile", "audio", path)
        self._files = files
        self._cache: DecodeCache | None = None
        self._masks = [spec for spec in model.inputs if spec.name == "attention_mask"]
        others = [spec for spec in model.inputs if spec not in self._masks]
        if len(others) != 1 or others[0].dtype.kind != "f" or len(others[0].shape) < 2:
            names = ", ".join(repr(spec.name) for spec in model.inputs)
            raise InputError(path, f"holds audio, which cannot fill the model's inputs {names}", USE_ARRAYS)
        self._input, self._extractor, self._settings = others[0], None, ""
        if spec.sample_rate:
            self._rate = spec.sample_rate
        elif config_path := model.find_file(PREPROCESSOR_CONFIG):
            self._extractor = _load_feature_extractor(config_path)
            self._rate, self._settings = self._extractor.sampling_rate, file_sha256(config_path)
            note(f"Preprocessing from {config_path}: {type(self._extractor).__name__} at {self._rate} Hz.")
        else:
            fix = 'State the rate that the model was trained at: "data": {"sample_rate": 16000}.'
            raise InputError(path, "holds audio, but the model's sample rate is not stated", fix)
        time_axes = [axis for axis in self._input.shape[1:] if axis != 1]
        self._is_waveform = len(time_axes) == 1
        if not self._is_waveform and self._extractor is None:
            cause = f"holds audio, but {self._input.name!r} takes {shape_text(self._input.shape)}, not a mono waveform"
            fix = f'Put the model\'s {PREPROCESSOR_CONFIG} beside it, and remove "sample_rate". Or: {USE_ARRAYS}'
            raise InputError(path, cause, fix)
        self._fixed_length = time_axes[0] if self._is_waveform and isinstance(time_axes[0], int) else None
        self._max_length = self._fixed_length or MAX_SECONDS * self._rate
        lengths = np.array([self._read_length(file) for file in files])
        if cut_count := int((lengths > self._max_length).sum()):
            note(f"{path}: {cut_count} of {len(files)} clips are cut to {self._max_length / self._rate:.3g} seconds")
        # Some feature extractors pad every clip to the same size.
        is_padded = self._fixed_length or (
            len({self._extract(np.zeros(self._rate * seconds, np.float32)).shape for seconds in (1, 2)}) == 1
        )
        lengths = lengths.clip(max=self._max_length)
        self._shape_ids = None if is_padded or lengths.min() == lengths.max() else lengths

    def __len__(self) -> int:
        return len(self._files)

    @property
    def shape_ids(self) -> Array | None:
        return self._shape_ids

    def read(self, rows: Array) -> dict[str, Array]:
        clips = (self._cache.load(row, self._decode) if self._cache else self._decode(row) for row in rows.tolist())
        feeds = stack_samples([{self._input.name: clip} for clip in clips])
        return feeds | {mask.name: np.ones(feeds[self._input.name].shape[:2], mask.dtype) for mask in self._masks}

    def content(self, row: int) -> bytes:
        return f"{file_sha256(self._files[row])} {self._rate} {self._settings}".encode()

    def name(self, row: int) -> str:
        return str(self._files[row])

    def cached(self) -> "AudioFiles":
        reader = copy.copy(self)
        reader._cache = self._cache or DecodeCache()
        return reader

    def _read_length(self, path: Path) -> int:
        with _open_sound_file(path) as file:
            return int(-(-file.frames * self._rate // file.samplerate))

    def _decode(self, row: int) -> Array:
        from scipy.signal import resample_poly

        with _open_sound_file(path := self._files[row]) as file:
            frame_count = -(-self._max_length * file.samplerate // self._rate)
            waveform = file.read(frame_count, "float32", always_2d=True).mean(axis=1)
            # The frame count of an MP3 file may be an estimate.
            if len(waveform) < MIN_DECODED_FRACTION * min(frame_count, file.frames):
                raise InputError(path, TRUNCATED, "Copy it again.")
            if not np.isfinite(waveform).all():
                raise InputError(path, "holds NaN or infinity", "Remove it, or save it again.")
            waveform = resample_poly(waveform, self._rate, file.samplerate)[: self._max_length]
        return self._extract(np.pad(waveform, (0, (self._fixed_length or len(waveform)) - len(waveform))))

    def _extract(self, waveform: Array) -> Array:
        """Return a batch of one sample for the model's input."""
        spec, values = self._input, waveform
        if self._extractor is not None:
            features = self._extractor(waveform, sampling_rate=self._rate, return_tensors="np")
            values = features[self._extractor.model_input_names[0]]
        if self._is_waveform and values.size == len(waveform):
            values = values.reshape(1, *(1 if axis == 1 else -1 for axis in spec.shape[1:]))
        sizes = zip(spec.shape[1:], values.shape[1:], strict=False)
        if values.ndim != len(spec.shape) or any(isinstance(axis, int) and axis != size for axis, size in sizes):
            cause = f"takes {shape_text(spec.shape)}, but {PREPROCESSOR_CONFIG} gives {shape_text(values.shape)}"
            raise InputError(f"input {spec.name!r}", cause, USE_ARRAYS)
        return values.astype(spec.dtype)


def _load_feature_extractor(path: Path) -> Any:
    """Only the classes of `transformers` itself are used: a file beside a model never names code to run."""
    require_extra("transformers", "audio", path)
    transformers, config = import_module("transformers"), read_json(path)
    try:
        # Early files for raw waveforms name no class.
        is_raw = config.get("feature_size") == 1
        name = config.get("feature_extractor_type", "Wav2Vec2FeatureExtractor" if is_raw else "")
        extractor_class = getattr(transformers, name)
        if not issubclass(extractor_class, transformers.SequenceFeatureExtractor):
            raise TypeError(f"{name} does not take audio")
        extractor = extractor_class.from_dict(config)
        if not 0 < extractor.sampling_rate <= MAX_SAMPLE_RATE:
            raise ValueError(f"sampling_rate={extractor.sampling_rate}")
    except (AttributeError, ImportError, KeyError, TypeError, ValueError) as error:
        cause = f"does not describe an audio feature extractor: {' '.join(str(error).split())[:200]}"
        raise InputError(path, cause, 'For plain waveforms, state "data": {"sample_rate": 16000}.') from error
    return extractor


@contextmanager
def _open_sound_file(path: Path) -> Iterator[Any]:
    soundfile = import_module("soundfile")
    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
            if not file.frames:
                raise InputError(path, "holds no audio", "Remove it.")
            if _is_truncated(file.extra_info):
                raise InputError(path, TRUNCATED, "Copy it again.")
            yield file
    except (soundfile.SoundFileError, OSError) as error:
        cause = f"is not readable audio: {getattr(error, 'error_string', error)}"
        raise InputError(path, cause, "Remove it, or save it again as WAV or FLAC.") from error


def _is_truncated(log: str) -> bool:
    """libsndfile reads a truncated file, and only logs that. Streamed files state about 2**31 or 2**32."""
    if "lacks an end-of-stream bit" in log and "Junk after the last page" in log:
        return True
    sizes = re.findall(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", log)
    return any(int(actual) < int(stated) < 2**31 - 2**16 for stated, actual in sizes)
