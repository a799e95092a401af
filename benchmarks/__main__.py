"""python -m benchmarks --shared PATH [suite ...]

A suite is a module of this package with `run(options)`. To add one, name it in SUITES.
"""

import argparse
import importlib
from pathlib import Path

from benchmarks import report

# name: whether it reads the benchmark data folder
SUITES = {
    "speed": False,
    "accelerator": False,
    "million": False,
    "memory": False,
    "calls": False,
    "first_calls": False,
    "scale": True,
    "references": True,
    "rules": True,
    "problems": True,
    "curves": True,
    "quantiles": True,
    "fit_tables": True,
    "fit_speed": True,
    "everyday": True,
    "shapes": True,
    "vsm": True,
    "nca": True,
    "neighbors": True,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all but accelerator"
    )
    parser.add_argument("--shared", type=Path, help="the folder that holds problems.py and data/")
    parser.add_argument("--repeats", type=int, default=5, help="warm calls to time")
    parser.add_argument("--match", default="", help="a pattern that picks rows of the calls suite")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, to see that it runs")
    options = parser.parse_args()
    suites = options.suites or [name for name in SUITES if name != "accelerator"]
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    for name in suites:
        if name not in SUITES:
            parser.error(f"there is no suite {name!r}; choose from {', '.join(SUITES)}")
        if SUITES[name] and not (options.shared and (options.shared / "data").is_dir()):
            parser.error(f"{name} needs --shared, the folder that holds problems.py and data/")

    report.share_threads()  # before a suite imports any numerical library
    report.machine()
    if options.smoke:
        print("\nSmoke run: these figures mean nothing.")
    for name in suites:
        importlib.import_module(f"benchmarks.{name}").run(options)


if __name__ == "__main__":
    main()
