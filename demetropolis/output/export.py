"""A result as an xarray tree in ArviZ's layout, and as ArviZ's own type."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from demetropolis.core.arrays import Array
from demetropolis.model.layout import AXIS_NAMES
from demetropolis.output.observations import build_observation_groups
from demetropolis.output.optional import import_optional
from demetropolis.output.protocol import ResultLike

if TYPE_CHECKING:
    from xarray import DataTree

Dims: TypeAlias = Mapping[str, str | Sequence[str]]

# netCDF reads a slash as a path, and refuses control characters and trailing spaces.
_ILLEGAL_CHARACTER = re.compile(r"[/\x00-\x1f\x7f]| \Z")
_ILLEGAL_START = re.compile(r"\A(?=[\x00-\x7f])(?=[^A-Za-z0-9_])")
_NETCDF_FLOAT_SIZES = (4, 8)  # bytes


def build_tree(
    result: ResultLike, dims: Dims, coords: Mapping[str, Any], log_likelihood: str | Iterable[str]
) -> "DataTree":
    """Build the tree of `result`; see `Result.to_xarray`."""
    xarray = import_optional("xarray", "xarray")
    pointwise = [log_likelihood] if isinstance(log_likelihood, str) else list(log_likelihood)
    _check_known("log_likelihood", pointwise, result.derived, "derived quantities")
    shapes = _get_shapes(result)
    fixed = {
        name: _to_netcdf_dtype(result.layout.get_fixed_value(name)) for name in result.layout.fixed
    }
    series = {record.name for record in result.layout.observations}.difference(shapes)
    axes = _name_dimensions(shapes, {k: v for k, v in dims.items() if k not in series}, fixed)
    sizes = _get_dimension_sizes(shapes, axes)
    _check_distinct_names([*AXIS_NAMES, *shapes, *sizes])
    coordinates = {**coords, **_find_coordinate_variables(axes, sizes, fixed, coords)}
    observation_groups, labels = build_observation_groups(result, dims, coordinates)
    _check_known("coords", coords, {**sizes, **labels}, "named axes")

    def build_dataset(
        values: Mapping[str, Array], own_axes: Mapping[str, Any], leading_axes: tuple[str, ...]
    ) -> Any:
        variables = {name: ((*leading_axes, *own_axes[name]), values[name]) for name in values}
        data = xarray.Dataset(variables, attrs=_build_attributes(result))
        data = data.assign_coords(
            {axis: coordinates.get(axis, np.arange(size)) for axis, size in data.sizes.items()}
        )
        return _rename_for_netcdf(data)

    groups = {}
    for group, variables in observation_groups.items():
        data = xarray.Dataset(variables, attrs=_build_attributes(result))
        data = data.assign_coords({axis: np.arange(size) for axis, size in data.sizes.items()})
        own_labels = {name: label for name, label in labels.items() if label[0][0] in data.dims}
        groups[group] = _rename_for_netcdf(data.assign_coords(own_labels))
    for prefix, part in (("", result), ("warmup_", result.warmup)):
        if part is None:
            continue
        values = part.layout.unpack_points(part.draws) | dict(part.derived)
        terms = {name: values.pop(name) for name in dict.fromkeys(pointwise)}
        groups[f"{prefix}posterior"] = build_dataset(values, axes, AXIS_NAMES)
        groups[f"{prefix}sample_stats"] = build_dataset(
            {"lp": part.log_density}, {"lp": ()}, AXIS_NAMES
        )
        if terms:
            groups[f"{prefix}log_likelihood"] = build_dataset(terms, axes, AXIS_NAMES)
    if fixed:
        groups["constant_data"] = build_dataset(fixed, axes, ())
    tree: DataTree = xarray.DataTree.from_dict(groups)
    return tree


def convert_for_arviz(tree: "DataTree") -> Any:
    """`tree` as the installed ArviZ takes it."""
    arviz = import_optional("arviz", None)
    # ArviZ 1 works on trees, but needs Python 3.12. Earlier versions refuse them.
    return arviz.from_datatree(tree) if arviz.__version__.startswith("0.") else tree


def _get_shapes(result: ResultLike) -> dict[str, tuple[int, ...]]:
    """The shape of each parameter, derived quantity and fixed value, without chain and draw."""
    layout = result.layout
    shapes = dict(zip(layout.names, layout.shapes, strict=True))
    shapes |= {name: values.shape[2:] for name, values in result.derived.items()}
    return shapes | {name: value.shape for name, value in layout.fixed.items()}


def _name_dimensions(
    shapes: Mapping[str, tuple[int, ...]], dims: Dims, fixed: Mapping[str, Array]
) -> dict[str, tuple[str, ...]]:
    """Name each quantity's own axes. A `fixed` vector named like a dimension lies along it."""
    _check_known("dims", dims, shapes, "quantities")
    given = {name: (axes,) if isinstance(axes, str) else tuple(axes) for name, axes in dims.items()}
    given_dimensions = {axis for axes in given.values() for axis in axes}
    axes = {}
    for name, shape in shapes.items():
        default = tuple(f"{_to_netcdf_name(name)}_dim_{i}" for i in range(len(shape)))
        if name in given_dimensions and name in fixed and len(shape) == 1:
            default = (name,)
        axes[name] = given.get(name, default)
        if len(axes[name]) != len(shape) or not set(axes[name]).isdisjoint(AXIS_NAMES):
            raise ValueError(
                f"dims: {name!r} has shape {shape}, so give it {len(shape)} names, not "
                f"{dims[name]!r}. Leave out chain and draw."
            )
    return axes


def _get_dimension_sizes(
    shapes: Mapping[str, tuple[int, ...]], axes: Mapping[str, tuple[str, ...]]
) -> dict[str, int]:
    """The size of each dimension in `axes`, which must be the same for all quantities."""
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        for axis, size in zip(axes[name], shape, strict=True):
            if sizes.setdefault(axis, size) != size:
                raise ValueError(
                    f"dims: the dimension {axis!r} has size {size} in {name!r}, but {sizes[axis]} "
                    "in another quantity. Give the two dimensions different names."
                )
    return sizes


def _find_coordinate_variables(
    axes: Mapping[str, tuple[str, ...]],
    sizes: Mapping[str, int],
    fixed: Mapping[str, Array],
    coords: Mapping[str, Any],
) -> dict[str, Array]:
    """Find the fixed vectors that are named like their dimension, and so are its coordinate.

    Args:
        axes: The dimensions of each quantity.
        sizes: The size of each dimension.
        fixed: The numeric fixed values.
        coords: The coordinates that the user gave.

    Raises:
        ValueError: A coordinate would overwrite a quantity of the same name.
    """
    names = [name for name in axes if name in sizes]
    for name in names:
        if name not in fixed or axes[name] != (name,):
            raise ValueError(
                f"dims: {name!r} names both a quantity and a dimension, which only a fixed vector "
                "along that dimension can do. Give the dimension another name."
            )
        if name in coords and not _are_equal(coords[name], fixed[name]):
            raise ValueError(
                f"coords: {name!r} differs from the fixed value of that name, and would overwrite "
                "it. Leave it out of coords, or give the dimension another name."
            )
    return {name: fixed[name] for name in names}


def _are_equal(labels: Any, values: Array) -> bool:
    array = np.asarray(labels)
    return array.dtype.kind in "biuf" and np.array_equal(array, values, equal_nan=True)


def _check_distinct_names(names: Iterable[str]) -> None:
    """Raise ValueError if two different `names` have the same name in netCDF."""
    originals: dict[str, str] = {}
    for name in names:
        if originals.setdefault(exported := _to_netcdf_name(name), name) != name:
            raise ValueError(
                f"{originals[exported]!r} and {name!r} are both exported as {exported!r}. "
                "Rename one."
            )


def _check_known(argument: str, names: Iterable[str], known: Mapping[str, Any], kind: str) -> None:
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"{argument}: {unknown} are not among the {kind}, {list(known)}.")


def _rename_for_netcdf(data: Any) -> Any:
    """Give the variables of the dataset `data` legal names; `long_name` keeps a changed one."""
    renamed = {name: new for name in data.variables if (new := _to_netcdf_name(name)) != name}
    for name in renamed:
        data[name].attrs["long_name"] = name
    return data.rename(renamed)


def _to_netcdf_name(name: str) -> str:
    """Replace illegal characters by "_", and put one before an illegal first character."""
    name = _ILLEGAL_CHARACTER.sub("_", name)
    return _ILLEGAL_START.sub("_", name)


def _to_netcdf_dtype(value: Array) -> Array:
    is_supported = value.dtype.kind != "f" or value.itemsize in _NETCDF_FLOAT_SIZES
    return value if is_supported else value.astype(float)


def _build_attributes(result: ResultLike) -> dict[str, Any]:
    return {
        "inference_library": "demetropolis",
        "converged": int(result.converged),  # netCDF has no booleans
        "diagnosis": result.diagnosis,
        "stop_reason": result.stop_reason,
        "n_evaluations": result.n_evaluations,
        "n_failures": result.failures.count,
        "n_warmup": result.n_warmup,
    }
