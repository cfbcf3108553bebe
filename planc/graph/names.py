"""PyTorch module paths, recovered from what each exporter leaves in the file."""

import fnmatch
import re
from collections import Counter
from collections.abc import Iterable

from planc.graph.model import Graph, Node
from planc.graph.operators import Trait, has

COLUMNS = ".columns"
"""The suffix of the name of a split kernel's first factor."""
_PARAMETER = re.compile(r"(.+)\.(?:weight|bias)(?:_quantized)?")


def scope(node: Node) -> str:
    """The path of the module that a node ran in, or ""."""
    for entry in node.proto.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            # A Python list: the modules from the root down, and last the operation.
            return str(["", "", *re.findall(r"'([^']*)'", entry.value)][-2])
    if not node.proto.name.startswith("/"):
        return ""
    # The legacy exporter writes /layer1/layer1.0/conv1/Conv: a numbered child repeats its parent's name.
    parts: list[str] = []
    for part in node.proto.name.split("/")[1:-1]:
        if parts and part.startswith(parts[-1] + "."):
            parts.pop()
        parts.append(part)
    return ".".join(parts)


def module_path(graph: Graph, node: Node) -> str:
    """A node's own parameter names it best. The scope of a Conv names the BatchNorm that was folded into it."""
    for name in node.inputs:
        while name in graph.constants and graph.only_user(name):
            if match := _PARAMETER.fullmatch(name):
                return match[1]
            producer = graph.producer.get(name)
            name = producer.input(0) if producer and has(producer.op, Trait.WRAPS) else ""
    if path := scope(node):
        return path
    shared = (_PARAMETER.fullmatch(name) for name in node.inputs if name in graph.constants)
    return next((match[1] for match in shared if match), node.label)


def unique(names: Iterable[str]) -> list[str]:
    """Number the repeats: block, block#2."""
    taken: set[str] = set()
    uses: Counter[str] = Counter()
    result = []
    for name in names:
        candidate = name
        while candidate in taken:
            uses[name] += 1
            candidate = f"{name}#{uses[name] + 1}"
        taken.add(candidate)
        result.append(candidate)
    return result


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """The name itself if there is one; else the names that match it as a glob, or lie inside it as a module."""
    listed = list(names)
    if pattern in listed:
        return [pattern]
    inside = (f"{pattern}.", f"{pattern}#")
    return [name for name in listed if fnmatch.fnmatchcase(name, pattern) or name.startswith(inside)]
