"""Runs the examples: those in docstrings, and the Python blocks of README.md and docs/."""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest

import jkr

matplotlib.use("agg")
# Research code runs under these, and whatever passes them passes the lenient defaults.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jkr=jkr, np=np, jax=jax, jnp=jnp)


@pytest.fixture(autouse=True, scope="session")
def _shared_compilations(pytestconfig):
    """Compiling is most of the suite's time, and workers and runs repeat each other's programs."""
    jax.config.update("jax_compilation_cache_dir", str(pytestconfig.cache.mkdir("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def pytest_collect_file(file_path: Path, parent):
    return Page.from_parent(parent, path=file_path) if file_path.suffix == ".md" else None


class Page(pytest.File):
    """One test for a page, so that its blocks run in order and in one process under xdist."""

    def collect(self):
        code, inside = [], False
        for line in self.path.read_text(encoding="utf-8").splitlines():
            inside = inside and line != "```"
            code.append(line if inside else "")  # blank lines keep the page's line numbers
            inside = inside or line == "```python"
        if any(code):
            program = compile("\n".join(code), str(self.path), "exec")
            yield Examples.from_parent(self, name="examples", program=program)


class Examples(pytest.Item):
    def __init__(self, *, program, **options):
        super().__init__(**options)
        self.program = program

    def runtest(self):
        # A page's own arithmetic is written for JAX's defaults.
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            exec(self.program, {"__name__": "__main__"})

    def repr_failure(self, excinfo, style=None):
        excinfo.traceback = excinfo.traceback.cut(path=self.path)
        return excinfo.getrepr(style="short")
