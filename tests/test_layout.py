"""Imports point down the layers, and `import demetropolis` stays light."""

import ast
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "demetropolis"
HEAVY = {
    "arviz", "arviz_stats", "cloudpickle", "distributed", "loky", "matplotlib", "mpi4py", "pandas",
    "psutil", "scipy", "sqlite3", "tqdm", "xarray",
}  # fmt: skip

# From the top down. The manual's table is the one list, so it cannot go stale.
LAYERS = re.findall(
    r"^\| `(\w+)(?:/|\.py)` \|", (ROOT / "docs" / "architecture.md").read_text("utf-8"), re.M
)


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imported_layers(path):
    """The layers that a file imports, within functions and for annotations too."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        else:
            continue
        for name in names:
            package, layer, *_ = [*name.split("."), "__init__"]
            if package == "demetropolis":
                yield layer if layer in LAYERS else "__init__"


def test_the_manual_lists_every_layer():
    assert sorted(LAYERS) == sorted({layer_of(path) for path in PACKAGE.rglob("*.py")})


def test_imports_point_down():
    upwards = [
        f"{path.relative_to(ROOT)} imports {layer}"
        for path in PACKAGE.rglob("*.py")
        for layer in imported_layers(path)
        if LAYERS.index(layer) < LAYERS.index(layer_of(path))
    ]
    assert upwards == []


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, demetropolis; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "demetropolis.sampling" in loaded
    assert loaded & HEAVY == set()
