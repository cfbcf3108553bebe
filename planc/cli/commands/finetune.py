"""Train a pruned ONNX file, from labels or from a teacher."""

import argparse

from planc.cli.options import add_tokenizer
from planc.cli.training_options import add_training, training_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a JSON recipe")
    parser.add_argument("model", metavar="MODEL", help="the ONNX file to train")
    parser.add_argument("-o", "--output", metavar="OUT", help="default: MODEL with .finetuned.onnx")
    parser.add_argument("--teacher", metavar="ONNX", help="a model to imitate, such as the unpruned one")
    add_training(parser)
    add_tokenizer(parser)


def run(arguments: argparse.Namespace) -> int:
    from planc.torch.training import finetune

    options = training_options(arguments) | {"tokenizer": arguments.tokenizer}
    trained = finetune(arguments.recipe, arguments.model, arguments.output, teacher=arguments.teacher, **options)
    print(trained.text(), end="")
    return 0
