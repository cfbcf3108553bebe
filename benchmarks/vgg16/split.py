"""Hold a validation split out of CIFAR-10's training images, so that the test split chooses nothing."""

import argparse
import random
from pathlib import Path

HELD_OUT_PER_CLASS = 200


def split(source: Path, target: Path) -> None:
    """Link the class folders of `source`/train and `source`/test into train, validation and test under `target`."""
    for folder in sorted(source.resolve().glob("*/*/")):
        files = sorted(folder.iterdir())
        held_out = set(random.Random(0).sample(files, HELD_OUT_PER_CLASS)) if folder.parent.name == "train" else set()
        for file in files:
            link = target / ("validation" if file in held_out else folder.parent.name) / folder.name / file.name
            link.parent.mkdir(parents=True, exist_ok=True)
            if not link.exists():
                link.symlink_to(file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="CIFAR-10 as train/CLASS/*.jpg and test/CLASS/*.jpg")
    parser.add_argument("target", type=Path)
    split(**vars(parser.parse_args()))
