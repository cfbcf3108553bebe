"""Small damage to bytes, text and JSON, and a quiet run of the command line."""

import contextlib
import io
import json
import random
import re

from planc.cli import main

NUMBERS = [0, 1, -1, 2, 3, 7, -5, 16, 255, 2**31 - 1, 2**40, -(2**63)]
VALUES = [*NUMBERS, 0.5, 0.999999, 1e-300, 1e308, None, True, "", "*", "[", "\x1b\0", "auto", "b9", "9M", "1ms", [], {}]
VALUES += ["\ud800", {"keep": 1}, {"kind": "budget", "max_flops": 0.3}, {"*": "auto"}, {"path": "\0"}, "0-99999999"]
WORDS = [
    "",
    "nan",
    "-1",
    "1e999",
    "9" * 5000,
    "\0",
    "\r",
    "\n",
    '"',
    ",",
    ";",
    "\t",
    "../",
    "٣",
    "²",
    "\ufeff",
    "[" * 5000,
]
WORDS += ["<a>", "&a;", "&a [*a]", "{[]: 1}", "!!python/name:os", "0", "7", "1e300", "x" * 200_000]


def mutated_bytes(content: bytes, draw: random.Random) -> bytes:
    # The structure is at the two ends of a file, around the weights.
    at = draw.choice([draw.randrange(min(len(content), 2000)), max(0, len(content) - draw.randrange(1, 200))])
    return content[:at] + draw.randbytes(draw.choice([0, 1, 1, 4])) + content[at + draw.choice([1, 1, 4, 10**9]) :]


def mutated_text(content: bytes, draw: random.Random) -> bytes:
    if draw.random() < 0.3:
        return mutated_bytes(content, draw)
    tokens = re.findall(rb"[\w.]+|\W", content)
    tokens[draw.randrange(len(tokens))] = draw.choice([draw.choice(WORDS).encode(), draw.choice(tokens)])
    return b"".join(tokens)


def mutated_document(text: str, draw: random.Random) -> bytes:
    if draw.random() < 0.2:
        return mutated_bytes(text.encode(), draw)
    holder = content = json.loads(text)
    while isinstance(inner := holder[key := draw.choice(list(holder))], dict) and inner and draw.random() < 0.8:
        holder = inner
    extra = draw.choice(["branches", "data", "mode", "seed", "layers", "allocation", "*"])
    holder[draw.choice([key, key, extra])] = draw.choice(VALUES)
    return json.dumps(content).encode()


def run(arguments: list[object]) -> tuple[int, str]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors := io.StringIO()):
        return main(list(map(str, arguments))), errors.getvalue()
