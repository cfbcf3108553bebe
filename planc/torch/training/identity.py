"""Telling whether a checkpoint belongs to a run. Paths are left out, so that a run can move."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from planc.base.files import file_sha256
from planc.formats.recipe import ByProfile, Recipe
from planc.graph.operators import Trait, has
from planc.training.bridge.weights import Roles, Use


def identities(recipe: Recipe, data: str, models: Iterable[nn.Module], first_version: bool) -> list[str]:
    """The hash of all that decides the weights: the recipe, the fingerprint of the data, and the starting models.

    The first version had a second one, for a recipe that left its data to the command line.
    """
    incidental: dict[str, Any] = dict.fromkeys(("schema_", "description", "weights"), True)
    incidental |= {"checkpoint_every": True, "validate_every": True, "data": {"path", "tokenizer"}}
    if recipe.sparsity and isinstance(recipe.sparsity.price, ByProfile):
        incidental["sparsity"] = {"price"}
        data += file_sha256(Path(recipe.sparsity.price.profile))
    if first_version and recipe.optimizer.vector_gain == 1:  # That was the default, and so left out.
        recipe = recipe.model_copy(update={"optimizer": recipe.optimizer.model_copy(update={"vector_gain": None})})
    recipes = [recipe]
    if first_version:
        recipes.append(recipe.model_copy(update={"data": recipe.data.model_copy(update={"path": None})}))
    texts = (each.model_dump_json(exclude=incidental, exclude_defaults=True) for each in recipes)
    digests = [hashlib.sha256(f"{text} {data}".encode()) for text in texts]
    for tensor in (tensor for model in models for tensor in model.state_dict().values()):
        for digest in digests:
            digest.update(tensor.cpu().numpy().tobytes())
    return [digest.hexdigest() for digest in digests]


class FirstVersionRoles(Roles):
    """A checkpoint of the first version also holds plain constants that were then taken for weights."""

    def is_shift_or_scale(self, name: str, use: Use) -> bool:
        node, position = use
        other = self.producers.get(node.input[1 - position])
        is_bias = node.op_type == "Add" and other is not None and has(other.op_type, Trait.LAYER)
        return is_bias or ("." in name and "/" not in name)
