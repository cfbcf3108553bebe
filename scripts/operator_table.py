"""The operator table of the docs, generated from the rules: python scripts/operator_table.py docs/operators.md"""

import sys
from collections import defaultdict
from pathlib import Path

import planc.coupling.rules  # noqa: F401
from planc.base.files import write_text
from planc.coupling.site import RULES, Rule

HEADER = "| Operators | Rule |\n|---|---|\n"


def with_operator_table(page: str) -> str:
    """The page, which ends with the table, brought up to date."""
    operators: dict[Rule, list[str]] = defaultdict(list)
    for op, rule in RULES.items():
        operators[rule].append(op)
    rows = (f"| {', '.join(ops)} | {(rule.__doc__ or '').splitlines()[0]} |\n" for rule, ops in operators.items())
    return page.partition(HEADER)[0] + HEADER + "".join(rows)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    write_text(path, with_operator_table(path.read_text(encoding="utf-8")))
