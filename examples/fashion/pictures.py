"""Save some of Fashion-MNIST's training pictures, without labels, to fine-tune on."""

import argparse
from pathlib import Path

import numpy as np
from train import read_split

PICTURES = 20_000

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with Fashion-MNIST's four .gz files")
    parser.add_argument("output", type=Path, help="an .npz file")
    arguments = parser.parse_args()
    np.savez(arguments.output, image=read_split(arguments.data, "train")[0][:PICTURES])
