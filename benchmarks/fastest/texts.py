"""The models that read text."""

import re
from pathlib import Path

import numpy as np

import planc
from benchmarks.drop_tasks import likelihood, nouns, on_text, text_samples
from benchmarks.fastest.subjects import Subject

FORTUNES = Path("/usr/share/games/fortunes")


def sentiment(model: Path, data: Path, run: Path) -> Subject:
    """There are no labels, so the score is the drop that planc estimates on other texts."""
    tokenizer, texts = model.with_suffix(".tokenizer.json"), _fortunes(10, 60)
    samples, test = _lines(run / "sayings.txt", texts[:1500]), _lines(run / "other-sayings.txt", texts[1500:2500])

    def kept(path: Path) -> list[float]:
        return [1.0 if path == model else 1 - planc.evaluate(path, test, against=model, tokenizer=tokenizer).drop.drop]

    return Subject(model, {"path": str(samples), "tokenizer": str(tokenizer)}, kept)


def neighbours(model: Path, data: Path, run: Path) -> Subject:
    """The share of their ten nearest neighbours that 1,000 short texts keep, and that 500 long ones keep."""
    tokenizer = model.with_suffix(".tokenizer.json")
    short, long = [gloss for _, gloss in nouns(2600, 7) if gloss], _fortunes(60, 200)
    samples = _lines(run / "texts.txt", short[1000:1800] + long[500:1300])
    tests = short[:1000], long[:500]

    def nearest(path: Path, texts: list[str]) -> np.ndarray:
        lines = text_samples(model, tokenizer, texts, run / "other-texts.txt")
        vectors = np.array([states.mean(axis=0) for _, states in on_text(path, lines)])
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return np.argsort(-vectors @ vectors.T, axis=1)[:, 1:11]

    def kept(path: Path) -> list[float]:
        pairs = ((nearest(model, texts), nearest(path, texts)) for texts in tests)
        return [float((old[:, :, None] == new[:, None]).any(axis=2).mean()) for old, new in pairs]

    return Subject(model, {"path": str(samples), "tokenizer": str(tokenizer)}, kept)


def language(model: Path, data: Path, run: Path) -> Subject:
    """The original's perplexity on other texts, over the result's."""
    tokenizer, texts = model.with_suffix(".tokenizer.json"), _fortunes(10, 60)
    samples = _lines(run / "fewer-sayings.txt", texts[:400])
    test = text_samples(model, tokenizer, texts[1500:1700], run / "other-texts.txt")

    def kept(path: Path) -> list[float]:
        return [1.0 if path == model else likelihood(path, test) / likelihood(model, test)]

    return Subject(model, {"path": str(samples), "tokenizer": str(tokenizer)}, kept)


def _fortunes(fewest: int, most: int) -> list[str]:
    """Those with this many words, shuffled."""
    files = sorted(path for path in FORTUNES.iterdir() if not path.suffix and path.is_file())
    texts = (text for path in files for text in re.split(r"\n%\n", path.read_text(errors="replace")))
    fitting = sorted({" ".join(text.split()) for text in texts if fewest <= len(text.split()) < most})
    return [fitting[index] for index in np.random.default_rng(0).permutation(len(fitting))]


def _lines(path: Path, texts: list[str]) -> Path:
    path.write_text("\n".join(texts) + "\n")
    return path
