"""Train YOLOv7 or VGG16 from a recipe, with or without sparsity."""

import argparse

from planc.cli.training_options import add_training, training_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a JSON recipe")
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="the ONNX file to write")
    parser.add_argument("--weights", metavar="PATH", help="an .onnx or .safetensors file to start from")
    add_training(parser)


def run(arguments: argparse.Namespace) -> int:
    from planc.torch.training import train

    trained = train(arguments.recipe, arguments.output, weights=arguments.weights, **training_options(arguments))
    print(trained.text(), end="")
    return 0
