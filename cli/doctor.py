"""Say which devices work, and how to get the others."""

import argparse
from dataclasses import asdict

from .common import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(arguments: argparse.Namespace) -> Result:
    from ..runtime.diagnosis import examine

    findings = examine()
    lines = [f"{x.name:<9}{'works' if x.works else 'missing':<9}{x.detail}" for x in findings]
    fields = {finding.name: asdict(finding) for finding in findings}
    return Result("\n".join(lines), fields, int(not any(x.works for x in findings[:2])))
