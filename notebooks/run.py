"""Runs notebooks from the top: `python run.py [--save] [NAME.ipynb ...]`; all by default."""

import argparse
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parent

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("paths", nargs="*", type=Path, default=sorted(FOLDER.glob("*.ipynb")))
parser.add_argument("--save", action="store_true", help="store the new outputs")
options = parser.parse_args()

for path in options.paths:
    notebook, start = nbformat.read(path, 4), time.perf_counter()
    NotebookClient(notebook, timeout=600, record_timing=False).execute(cwd=FOLDER)
    print(f"{path.name}: {time.perf_counter() - start:.0f} s")
    if options.save:
        for cell in notebook.cells:  # warnings name the paths of the machine that ran them
            if "outputs" in cell:
                cell.outputs = [each for each in cell.outputs if each.get("name") != "stderr"]
        nbformat.write(notebook, path)
