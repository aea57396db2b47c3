"""Hands the process over to `ptxgym train`, so that the two can never differ."""

import runpy
import sys

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    runpy.run_module("ptxgym.cli", run_name="__main__")
