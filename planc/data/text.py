"""Texts and pairs of texts as samples: tokenized, and truncated to what the model takes."""

import json
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.notes import note
from planc.base.progress import progress
from planc.data.cache import RecordFile
from planc.data.core import Dataset
from planc.data.lines import Locations, read_lines
from planc.data.model_files import ModelFiles
from planc.data.reader import SampleReader
from planc.data.sketches import sketch_tokens
from planc.data.tokenizer import Tokenizer
from planc.formats.data import DataSpec
from planc.graph.model import Graph
from planc.graph.save import open_session
from planc.runtime.sequences import Role, completed, derived_inputs, input_with
from planc.runtime.session import InputSpec, RunError, fixed_batch

MAX_TOKENS = 2048
"""Rotary and relative positions set no limit of their own, and attention's memory grows with the square."""
SHORTEST_TRIAL = 4


class TextSamples(SampleReader):
    """`append` all texts, and then `tokenize` the rows that will be read. Both are kept in temporary files."""

    def __init__(self, path: Path, model: ModelFiles, tokenizer_path: Path, locations: Locations) -> None:
        self._path, self._locations, self._inputs = path, locations, model.inputs
        self._tokens, self._types = _token_input(path, model.inputs), input_with(Role.TYPES, model.inputs)
        self._fixed = _fixed_length(model.inputs, self._tokens)
        if self._fixed == 1:
            fix = "Use the export that reads a whole prompt, or save its inputs with numpy.savez."
            raise InputError(path, f"is text, but {self._tokens.name!r} takes one token at a time", fix)
        self._tokenizer = Tokenizer(tokenizer_path)
        self._pad_id, self._texts, self._encodings = self._tokenizer.pad_id, RecordFile(), RecordFile()
        self._lengths = self._encoding_indices = np.zeros(0, np.intp)
        self._is_pair = False
        self._is_unmasked = self._fixed is None and input_with(Role.MASK, model.inputs) is None
        """Such a model would take padding for text, so a batch is cut to its shortest sample instead."""

    def __len__(self) -> int:
        return len(self._texts)

    @property
    def lengths(self) -> Array:
        return self._lengths

    @property
    def shape_ids(self) -> Array | None:
        return self._lengths if self._is_unmasked else None

    def append(self, texts: Sequence[str]) -> None:
        self._is_pair = len(texts) > 1
        # JSON can hold unpaired surrogates, which no tokenizer takes.
        self._texts.append(json.dumps(texts, ensure_ascii=False).encode(errors="replace"))

    def tokenize(self, rows: Array, graph: Graph | None) -> Array:
        """Return the indices of the `rows` that have tokens. With `graph`, they are checked against its tables."""
        self._lengths, self._encoding_indices = np.zeros(len(self), np.intp), np.zeros(len(self), np.intp)
        max_length = self._fixed or MAX_TOKENS
        # One more token shows which texts are too long.
        max_id = max(self._encode_rows(rows, max_length + 1), default=-1)
        if max_id < 0:
            cause = f"holds no text that {self._tokenizer.path} knows"
            raise InputError(self._path, cause, "Name the tokenizer.json that comes with the model.")
        if graph is not None:
            trial = _Trial(graph, self._tokens, self._fixed)
            trial.check_ids(max_id, self._tokenizer.path)
            # A padding token may have been added to the tokenizer alone. Under a mask, any id will do.
            self._pad_id = 0 if self._pad_id > max_id and not trial.takes(self._pad_id) else self._pad_id
            max_length = self._fixed or trial.longest(min(max_length, int(self._lengths.max())), max_id)
        indices = np.flatnonzero(self._lengths[rows])
        if len(long_rows := np.flatnonzero(self._lengths > max_length)):
            list(self._encode_rows(long_rows, max_length))
            limit = f"{max_length} tokens that {'planc reads' if max_length == MAX_TOKENS else 'the model takes'}"
            note(f"{self._path}: {len(long_rows)} of {len(indices)} texts are cut to the {limit}")
        return indices

    def read(self, rows: Array) -> dict[str, Array]:
        lengths = self._lengths[rows]
        width = self._fixed or (lengths.min() if self._is_unmasked else lengths.max())
        real = np.arange(width) < lengths[:, None]
        token_ids, type_ids = np.hstack([self._read_encoding(row)[:, :width] for row in rows])
        feeds = {self._tokens.name: np.full(real.shape, self._pad_id, self._tokens.dtype)}
        feeds[self._tokens.name][real] = token_ids
        if self._types and self._is_pair:
            feeds[self._types.name] = np.zeros(real.shape, self._types.dtype)
            feeds[self._types.name][real] = type_ids
        return completed(self._inputs, feeds, real)

    def content(self, row: int) -> bytes:
        encoding = self._read_encoding(row)
        return f"{(encoding if self._is_pair else encoding[0]).tolist()}".encode()

    def name(self, row: int) -> str:
        return self._locations.format(row)

    def sketch(self, rows: Array) -> Array:
        return np.array([sketch_tokens(*self._read_encoding(row)) for row in rows])

    def _encode_rows(self, rows: Array, max_length: int) -> Iterator[int]:
        """Store the encoding of each row, and yield its largest token id, or -1 if it has no tokens."""
        encodings = self._tokenizer.encode((json.loads(self._texts.read(row)) for row in rows), max_length)
        for row, encoding in zip(rows, progress(encodings, "tokenizing", len(rows)), strict=True):
            self._lengths[row], self._encoding_indices[row] = (
                encoding.shape[1],
                self._encodings.append(encoding.tobytes()),
            )
            yield int(encoding[0].max(initial=-1))

    def _read_encoding(self, row: int) -> Array:
        return np.frombuffer(self._encodings.read(self._encoding_indices[row]), np.int32).reshape(2, -1)


def open_text_files(path: Path, files: Sequence[Path], spec: DataSpec, model: ModelFiles) -> Dataset:
    """Each line that is not blank is a sample. `path` is the only one of `files`, or their directory."""
    locations = Locations()
    reader = TextSamples(path, model, model.find_tokenizer(spec, path), locations)
    for file in files:
        for number, line in enumerate(read_lines(file), 1):
            if text := line.rstrip():
                locations.append(file, number)
                reader.append([text])
    if not len(reader):
        raise InputError(path, "is empty: it holds no text", "Pass a text file in UTF-8, with one sample a line.")
    dataset = Dataset(str(path), reader, np.arange(len(reader))).spread(spec.samples or len(reader))
    return dataset.subset(reader.tokenize(dataset.rows, model.graph))


def _token_input(place: Path, inputs: Sequence[InputSpec]) -> InputSpec:
    tokens, fix = (
        input_with(Role.TOKENS, inputs),
        "Save the inputs with numpy.savez, keyed by name, and pass that file.",
    )
    if tokens is None:
        raise InputError(place, "is read as text, but the model takes no token ids", f"Remove the tokenizer. {fix}")
    if others := [spec.name for spec in inputs if spec != tokens and spec.name not in derived_inputs(inputs)]:
        raise InputError(place, f"is text, which cannot fill the model's {', '.join(map(repr, others))}", fix)
    return tokens


def _fixed_length(inputs: Sequence[InputSpec], tokens: InputSpec) -> int | None:
    mask = input_with(Role.MASK, inputs) or tokens
    return next((axis for axis in (tokens.shape[1], mask.shape[1]) if isinstance(axis, int)), None)


class _Trial:
    """Finds the sizes of the model's tables by running it, since ONNX Runtime refuses an index past a table's end.

    That holds wherever a table is (in a branch, in a fused operator) and whatever offset its positions start at.
    """

    def __init__(self, graph: Graph, tokens: InputSpec, fixed: int | None) -> None:
        self._graph, self._tokens, self._short = graph, tokens, fixed or SHORTEST_TRIAL
        self._session = open_session(graph.proto, graph.store, optimize=False, arena=False, place=graph.place)
        self._run(0, self._short)

    def takes(self, token: int) -> bool:
        return not self._fails(token, self._short)

    def check_ids(self, highest: int, tokenizer: Path) -> None:
        if not self.takes(highest):
            size = bisect_left(range(highest), True, key=lambda token: not self.takes(token))
            cause = f"gives the id {highest}, but the embedding table of {self._graph.place} has only {size} rows"
            raise InputError(tokenizer, cause, "Name the tokenizer.json that comes with the model.")

    def longest(self, wanted: int, token: int) -> int:
        """`token` must not be padding, which some models give no position."""
        if wanted <= self._short or not self._fails(token, wanted):
            return wanted
        return bisect_left(range(wanted), True, self._short, key=lambda length: self._fails(token, length)) - 1

    def _fails(self, token: int, length: int) -> bool:
        try:
            self._run(token, length)
        except RunError:
            return True
        return False

    def _run(self, token: int, length: int) -> None:
        ids = np.full((fixed_batch(self._graph.inputs) or 1, length), token, self._tokens.dtype)
        self._session.run(completed(self._graph.inputs, {self._tokens.name: ids}, np.ones(ids.shape, bool)))
