"""Reads from a jaxpr what would cost time on an accelerator."""

import math

import jax
import numpy as np

import jkr


def traced(function, *shapes):
    with jkr.tuned_for("accelerator"):
        arguments = (jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
        return jax.make_jaxpr(lambda *arrays: function(*arrays))(*arguments)


def _inner(step):
    parts = [*step.params.values(), *step.params.get("branches", ())]
    return [each for each in parts if hasattr(each, "eqns")]


def _turns(step, of_a_while):
    if step.primitive.name == "scan":
        return -(-step.params["length"] // max(step.params["unroll"], 1))
    return of_a_while if step.primitive.name == "while" else 1


def steps(jaxpr, of_a_while=1, turns=1):
    """Each step, on every branch, with the number of times that the loops around it turn."""
    for step in jaxpr.eqns:
        yield step, turns
        for each in _inner(step):
            yield from steps(each, of_a_while, turns * _turns(step, of_a_while))


def names(jaxpr):
    return {step.primitive.name for step, _ in steps(jaxpr)}


def racing_sums(jaxpr):
    return [
        step
        for step, _ in steps(jaxpr)
        if step.primitive.name == "scatter-add"
        and step.outvars[0].aval.dtype.kind == "f"
        and not step.params["unique_indices"]
    ]


def serial_turns(jaxpr, of_a_while):
    return max(turns for _, turns in steps(jaxpr, of_a_while))


def scores_ranked(jaxpr, of_a_while):
    """Every pair that a search meets is one score, which goes into a minimum or a `top_k`."""
    ranking = ("reduce_min", "top_k")
    return sum(
        turns * math.prod(step.invars[0].aval.shape)
        for step, turns in steps(jaxpr, of_a_while)
        if step.primitive.name in ranking
    )
