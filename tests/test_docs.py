"""The README and the manual run as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import demetropolis as dm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)


def extract_blocks(page, language):
    return [
        code
        for _, block_language, code in CODE_BLOCK.findall(page.read_text("utf-8"))
        if block_language == language
    ]


def run_command(command, directory):
    environment = {**os.environ, "MPLBACKEND": "Agg"}
    process = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    "page", [p for p in PAGES if extract_blocks(p, "python")], ids=lambda p: p.stem
)
@pytest.mark.slow
def test_page_code_runs(page, tmp_path):
    """A page's Python blocks make one script, and its `$ demetropolis` lines run after that."""
    (tmp_path / "page.py").write_text("\n".join(extract_blocks(page, "python")), "utf-8")
    run_command([sys.executable, "page.py"], tmp_path)
    for line in re.findall(
        r"^\$ demetropolis (.*)", "".join(extract_blocks(page, "console")), re.M
    ):
        if line.startswith("export"):
            pytest.importorskip("h5netcdf")
        run_command([sys.executable, "-m", "demetropolis.cli", *line.split()], tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="needs bash")
def test_shell_scripts_parse(tmp_path):
    scripts = [code for page in PAGES for code in extract_blocks(page, "bash")]
    assert scripts
    for script in scripts:
        run_command(["bash", "-n", "-c", script], tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_mentioned_files_and_names_exist(page):
    text = page.read_text("utf-8")
    links = re.findall(r"\]\((?!https?:)([^)#]+)", CODE_BLOCK.sub("", text))
    files = [page.parent / link for link in links]
    files += [ROOT / path for path in re.findall(r"\b(?:examples|tests)/[\w/-]+\.\w+", text)]
    assert [str(file) for file in files if not file.exists()] == []
    modules = [ROOT / name.replace(".", "/") for name in re.findall(r"-m (benchmarks[\w.]*)", text)]
    assert [str(m) for m in modules if not (m.is_dir() or m.with_suffix(".py").exists())] == []
    assert set(re.findall(r"\bdm\.(\w+)", text)) <= set(dm.__all__)


def test_reference_lists_every_public_name_once():
    text = "\n".join(page.read_text("utf-8") for page in PAGES)
    assert sorted(re.findall(r"^::: demetropolis\.(\w+)", text, re.M)) == sorted(dm.__all__)
