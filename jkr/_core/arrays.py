"""One argument at a time: users' containers become arrays, and concrete values are checked."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jkr._core.checks import expect
from jkr._core.numerics import is_traced, namespace


def numeric(value: Any, name: str) -> Any:
    """A NumPy array of real numbers, or a tracer. Halves become float32."""
    if hasattr(value, "toarray"):
        raise TypeError(
            f"{name} is a sparse matrix. Pass {name}.toarray() if that fits in memory, or reduce "
            "it first, as scikit-learn's TruncatedSVD does; give a category as one column of labels"
        )
    if np.ma.isMaskedArray(value):
        value = np.ma.filled(np.ma.asarray(value, float), np.nan)
    try:
        array = value if is_traced(value) else np.asarray(value)
    except jax.errors.TracerArrayConversionError:  # a list of tracers
        array = jnp.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular; pad ragged rows at weight 0") from error
    if is_traced(array):
        refuse_symbolic(array.shape, name)
    if array.dtype == object:
        array = _from_objects(array, value, name)
    if array.dtype.kind == "f" or jnp.issubdtype(array.dtype, jnp.floating):  # as is bfloat16
        return array.astype(np.float32) if array.dtype.itemsize < 4 else array
    if array.dtype.kind not in "biu":
        raise TypeError(f"{name} must hold real numbers; got dtype {array.dtype}")
    return array


def refuse_symbolic(shape: tuple[Any, ...], name: str) -> None:
    if not all(isinstance(size, int) for size in shape):
        raise TypeError(
            f"{name} has the symbolic shape {shape}, but jkr chooses its algorithm and its tiles "
            "from the sizes. Export for a fixed batch size, and pad the queries to it"
        )


def is_missing(entry: Any) -> bool:
    """Whether one Python object is None, NaN, NaT or pandas' NA."""
    if entry is None or type(entry).__name__ == "NAType":
        return True
    return not hasattr(entry, "__len__") and bool(entry != entry)


def missing(values: np.ndarray) -> np.ndarray:
    """Where a flat array of any dtype holds None, NaN, NaT or pandas' NA."""
    if values.dtype != object:
        return values != values
    return np.array([is_missing(value) for value in values], bool)


def with_gaps(values: Any) -> tuple[np.ndarray, np.ndarray]:
    """Labels or ids of any type, and where they are missing or masked."""
    array = np.asarray(values)
    is_text = array.dtype.kind in "US" and not isinstance(values, np.ndarray)
    entries = np.asarray(values, object) if is_text else array  # NumPy would write NaN as "nan"
    gaps = missing(entries.ravel()).reshape(array.shape)
    if hasattr(values, "is_null"):  # pyarrow may convert a null to any of the other labels
        gaps |= np.asarray(values.is_null())
    return array, (gaps | np.ma.getmaskarray(values)) if np.ma.isMaskedArray(values) else gaps


def column_names(table: Any) -> list[Any] | None:
    """Of a pandas, polars or pyarrow table. In the last, `columns` holds the values."""
    for attribute in ("column_names", "columns"):
        if hasattr(type(table), attribute):
            return list(getattr(table, attribute))
    return None


def _from_objects(array: np.ndarray, source: Any, name: str) -> np.ndarray:
    """Mixed columns as float64, with NaN for None and pandas' NA."""
    floats = np.empty(array.shape)
    for index, entry in np.ndenumerate(array):
        if is_missing(entry):
            floats[index] = np.nan
        elif hasattr(entry, "__float__") and not isinstance(entry, str):
            floats[index] = entry
        else:
            names = column_names(source)
            place = "it" if names is None else f"column {names[index[1]]!r}"
            raise TypeError(
                f"{name} must hold real numbers, but {place} has {entry!r}; encode it as numbers"
            )
    return floats


def require(good: Any, values: Any, name: str, message: str, names: Any = None) -> None:
    """Raises at the first entry that is not `good`. Traced values pass, to become NaN later."""
    if is_traced(good):
        return expect(lambda: good)
    if np.asarray(good).all():
        return
    index = tuple(int(i) for i in np.argwhere(~np.asarray(good))[0]) if np.ndim(good) else ()
    place = f" at row {index[0]}" if index else ""
    if len(index) == 2:
        place += f", column {index[1] if names is None else names[index[1]]!r}"
    raise ValueError(f"{name} {message}; got {np.asarray(values)[index]}{place}")


def positive(value: Any, name: str, *, or_zero: bool = False) -> Any:
    """An option that must be finite and positive, as floats; NaN where a traced one is not."""
    array = to_float(numeric(value, name))
    good = ((array >= 0) if or_zero else (array > 0)) & (array < np.inf)
    require(good, array, name, f"must be finite and {'not negative' if or_zero else 'positive'}")
    return namespace(array).where(good, array, np.nan)


def scalar(value: Any, name: str, *, or_zero: bool = False) -> Any:
    """`positive`, for an option that is one number."""
    array = positive(value, name, or_zero=or_zero)
    if array.size != 1:
        raise ValueError(f"{name} must be one number; got shape {array.shape}")
    return array.reshape(())


def count(value: Any, name: str, least: int = 1) -> int:
    """An option that fixes a shape."""
    if is_traced(value) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, and static under jit; got {value!r}")
    if operator.index(value) < least:
        raise ValueError(f"{name} must be at least {least}; got {value}")
    return operator.index(value)


def to_float(array: Any) -> Any:
    """Casts to float32, or to float64 if the user enabled x64."""
    dtype = jax.dtypes.canonicalize_dtype(float)
    if is_traced(array):
        return jax.lax.convert_element_type(array, dtype)
    with np.errstate(over="ignore"):  # the callers' checks name the argument
        return np.asarray(array, dtype)
