"""Gaussian sums in one column in linear time, by interpolation: a fast Gauss transform.

Over a cell no wider than h, a Gaussian is a polynomial of degree 7, to a float32's rounding. So
eight Chebyshev `nodes` stand in for all the rows and queries in a cell, and each node need only
meet those that are next to it. The cells lie on a regular `grid`, or along the sorted rows, in a
`band`. Beside each sum runs an estimate of its error, by which `transform` judges each query.
"""
