"""Writes a seeded checkpoint at a real model's size, in its published layout, from its config.json alone.

python -m benchmarks.checkpoints CONFIG FOLDER [--layers N] [--quantise FORMAT] [--sparse-experts] [--seed N]
"""

import argparse
import sys
from pathlib import Path

from stages.errors import BuildError
from tests.support.packed import PRESETS
from tests.support.seeded import write_seeded


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoints", description=__doc__)
    parser.add_argument("config", type=Path, help="a config.json, or the folder that holds it")
    parser.add_argument("folder", type=Path, help="where to write; it must not exist")
    parser.add_argument("--layers", type=int, help="text layers, fewer or more than the config has")
    parser.add_argument("--quantise", choices=[*PRESETS, "none"], help="by default, as the config says")
    parser.add_argument("--sparse-experts", action="store_true", help="experts are zeros that take no disk")
    parser.add_argument("--seed", type=int, default=0)
    try:
        print(write_seeded(**vars(parser.parse_args())))
    except BuildError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
