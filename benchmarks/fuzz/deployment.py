"""Random graphs through int8, positions and fastest."""

from pathlib import Path

from tests.deployment_checks import check_random_graph


def run_trial(seed: int, output_directory: Path) -> str:
    return check_random_graph(seed)
