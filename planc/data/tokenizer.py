"""A tokenizer.json, through the `tokenizers` library."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.extras import require_extra
from planc.base.files import read_error

PAD_TOKENS = ("[pad]", "<pad>", "<|pad|>")
BATCH_SIZE = 256


class Tokenizer:
    """The padding and truncation in the file are left over from its last use, and are ignored."""

    def __init__(self, path: Path) -> None:
        require_extra("tokenizers", "text", path)
        self.path = path
        with self._reading():
            self._settings = json.loads(path.read_bytes())
            added = self._settings.get("added_tokens", [])
            named = (token["id"] for token in added if token["content"].lower() in PAD_TOKENS)
            self.pad_id = int((self._settings.get("padding") or {}).get("pad_id", next(named, 0)))

    def encode(self, samples: Iterable[Sequence[str]], longest: int) -> Iterator[Array]:
        """Yield [token ids, type ids] for each text or pair, with special tokens, truncated to `longest` tokens."""
        truncation = {"max_length": longest, "strategy": "LongestFirst", "direction": "Right", "stride": 0}
        with self._reading():
            settings = json.dumps(self._settings | {"padding": None, "truncation": truncation})
            encoder: Any = import_module("tokenizers").Tokenizer.from_str(settings)
            # Version 1 encodes only once it is compiled. `transformers` still installs a version before that.
            encoder = encoder.compile() if hasattr(encoder, "compile") else encoder
        for batch in batched(samples, BATCH_SIZE):
            with self._reading():
                encodings = encoder.encode_batch([texts[0] if len(texts) == 1 else tuple(texts) for texts in batch])
            yield from (np.array([encoding.ids, encoding.type_ids], np.int32) for encoding in encodings)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            fix = "Check the path, which a plan or lock states from its own folder, or pass --tokenizer."
            raise InputError(self.path, read_error(self.path, error).cause, fix) from error
        except Exception as error:  # The library raises plain Exception.
            cause = f"is not a usable tokenizer: {' '.join(str(error).split())[:200]}"
            raise InputError(self.path, cause, "Name the tokenizer.json that comes with the model.") from error
