"""Evenly spaced frames of video files, as images."""

import threading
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
from planc.base.progress import progress
from planc.data.cache import DecodeCache
from planc.data.images import MAX_PIXELS, ImageInput
from planc.data.reader import SampleReader

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".wmv")
CONTAINER_FORMATS = "mov,matroska,avi,mpeg,mpegts,asf"
"""Playlist formats are left out, since they name other files and URLs."""
DEFAULT_FRAME_COUNT = 1024
GROUP_SECONDS = 2
DEFAULT_FRAME_RATE = 25
MAX_MISSING_SECONDS = 1

_decode_lock = threading.Lock()


class VideoFrames(SampleReader):
    """Seeking is slow, so the first read of a file decodes all its selected frames into a temporary file."""

    def __init__(self, path: Path, files: Sequence[Path], target: ImageInput, frame_count: int | None) -> None:
        require_extra("av", "video", path)
        self._files, self._target, self._cache = files, target, DecodeCache()
        self._digests = [file_sha256(file) for file in files]
        counts, rates = map(np.array, zip(*map(_count_frames, files), strict=True))
        total = int(counts.sum())
        selected_count = min(frame_count or DEFAULT_FRAME_COUNT, total)
        positions = (2 * np.arange(selected_count) + 1) * total // (2 * selected_count)
        self.file_indices = np.searchsorted(counts.cumsum(), positions, side="right")
        self._frame_indices = positions - (counts.cumsum() - counts)[self.file_indices]
        intervals = self._frame_indices // (GROUP_SECONDS * rates[self.file_indices])
        self.group_ids = np.cumsum(np.r_[0, (np.diff(intervals) != 0) | (np.diff(self.file_indices) != 0)])
        """Equal for the frames of one interval of GROUP_SECONDS."""
        note(f"{path}: using {selected_count:,} evenly spaced frames of {total:,}")

    def __len__(self) -> int:
        return len(self.file_indices)

    def read(self, rows: Array) -> dict[str, Array]:
        with _decode_lock:
            for row in rows.tolist():
                if row not in self._cache:
                    self._decode_file(self.file_indices[row])
        frames = [self._target.normalize(self._cache.read(row)) for row in rows.tolist()]
        return {self._target.spec.name: np.ascontiguousarray(frames)}

    def content(self, row: int) -> bytes:
        return f"{self._digests[self.file_indices[row]]} {self._frame_indices[row]} {self._target.settings}".encode()

    def name(self, row: int) -> str:
        return f"{self._files[self.file_indices[row]]}: frame {self._frame_indices[row]}"

    def _decode_file(self, file_index: int) -> None:
        rows, path = np.flatnonzero(self.file_indices == file_index), self._files[file_index]
        pending = dict(zip(self._frame_indices[rows].tolist(), rows.tolist(), strict=True))
        with _open_video_stream(path) as stream:
            frames = progress(stream.container.decode(stream), "decoding video", max(pending) + 1)
            for index, frame in enumerate(frames):
                if index in pending:
                    image = frame.to_image().rotate(frame.rotation, expand=True)
                    self._cache.store(pending.pop(index), self._target.fit(image))
                if not pending:
                    return
        raise InputError(path, f"is damaged: frame {min(pending)} cannot be decoded", "Copy or encode it again.")


def _count_frames(path: Path) -> tuple[int, float]:
    """Return the number of frames and the frame rate, without decoding."""
    with _open_video_stream(path) as stream:
        container, frame_count, end_time = stream.container, 0, 0.0
        for packet in container.demux():
            if packet.pts is not None:
                end_time = max(end_time, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream is stream and packet.size and not packet.is_discard:
                if packet.is_corrupt:
                    raise InputError(path, f"is truncated or damaged at frame {frame_count}", "Copy it again.")
                frame_count += 1
        # FFmpeg reads a truncated Matroska file without an error. Durations are in microseconds.
        if end_time + MAX_MISSING_SECONDS < (duration := (container.duration or 0) / 1e6):
            raise InputError(
                path, f"is truncated: it ends at {end_time:.1f} of {duration:.1f} seconds", "Copy it again."
            )
        if not frame_count:
            raise InputError(path, "holds no frames", "Copy or encode it again.")
        return frame_count, float(stream.average_rate or DEFAULT_FRAME_RATE)


@contextmanager
def _open_video_stream(path: Path) -> Iterator[Any]:
    av = import_module("av")
    try:
        with path.open("rb") as file, av.open(file, options={"format_whitelist": CONTAINER_FORMATS}) as container:
            if not container.streams.video:
                raise InputError(path, "has no video stream", "Remove it. For its sound, save that as WAV or FLAC.")
            stream = container.streams.video[0]
            codec = stream.codec_context
            if codec is None or codec.width * codec.height > MAX_PIXELS:
                cause = f"has an unknown codec, or frames larger than the limit of {MAX_PIXELS:,} pixels"
                raise InputError(path, cause, "Encode it again as H.264.")
            yield stream
    except (av.FFmpegError, OSError) as error:
        cause = f"is not a readable video, so it may be truncated or damaged: {error.strerror}"
        raise InputError(path, cause, "Copy or encode it again.") from error
