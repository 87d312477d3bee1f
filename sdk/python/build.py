"""Builds the project in the working directory into a component: `python3 build.py OUT.wasm [MODULE]`."""

# So that an old Python gets as far as the message about its version.
from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

TOOLCHAIN = "componentize-py==0.25.1"
SDK = Path(__file__).resolve().parent
VENV = Path(".venv").absolute()


def install_hint(debian: str) -> str:
    return "brew install python" if sys.platform == "darwin" else f"sudo apt-get install {debian}"


def read_project() -> dict[str, Any]:
    if find_spec("tomllib") is None:
        sys.exit(f"error: Python 3.11 or newer must be `python3`. To install it: {install_hint('python3')}")
    import tomllib

    try:
        return tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))
    except (OSError, tomllib.TOMLDecodeError) as error:
        sys.exit(f"error: cannot read pyproject.toml: {error}")


def install(project: dict[str, Any]) -> None:
    """Brings .venv up to date with the toolchain, the dependencies and the `dev` group."""
    dev = [entry for entry in project.get("dependency-groups", {}).get("dev", []) if isinstance(entry, str)]
    wanted = [TOOLCHAIN, *project.get("project", {}).get("dependencies", []), *dev]
    # A venv's scripts hold its path, so one that has moved is made again.
    stamp, fingerprint = VENV / "ondue-installed", "\n".join([str(VENV), *wanted])
    installed = stamp.read_text() if stamp.exists() else ""
    python = VENV / "bin/python"
    if installed == fingerprint and python.exists():
        return
    moved = installed != "" and installed.splitlines()[0] != str(VENV)
    if moved or not python.exists() or not (VENV / "bin/pip").exists():
        if find_spec("venv") is None or find_spec("ensurepip") is None:
            sys.exit(f"error: Python's venv module is missing. To install it: {install_hint('python3-venv')}")
        run([sys.executable, "-m", "venv", *(["--clear"] if moved else []), str(VENV)], "cannot make .venv")
    print(f"Installing {', '.join(wanted)} into .venv", file=sys.stderr)
    pip = [str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    run([*pip, *wanted], "pip could not install the dependencies")
    stamp.write_text(fingerprint)


def run(command: list[str], failure: str) -> None:
    if subprocess.run(command, stdout=sys.stderr, check=False).returncode != 0:
        sys.exit(f"error: {failure}")


def componentize(module: str, out: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        entry = f"from ondue._component import export\nHandler = export({module!r})\n"
        Path(scratch, "ondue_entry.py").write_text(entry)
        # A copy, because importing writes __pycache__ folders.
        shutil.copytree(SDK / "ondue", Path(scratch, "ondue"))
        command = [str(VENV / "bin/componentize-py"), "--quiet", "-d", str(SDK / "wit"), "--world-module", "ondue_wit"]
        command += ["componentize", "ondue_entry", "-o", str(out), "-p", scratch, "-p", "."]
        command += ["-p", "src"] if Path("src").is_dir() else []
        variables = {**os.environ, "VIRTUAL_ENV": str(VENV), "RUST_BACKTRACE": "0", "RUST_LIB_BACKTRACE": "0"}
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{readable(done.stdout + done.stderr)}\nerror: cannot build the module {module}")


def readable(output: str) -> str:
    """The traceback of the project's code, without the toolchain's own around it."""
    inner = re.search(r"AssertionError: (.*?)(?:\n+Caused by:|\Z)", output, re.DOTALL)
    if inner is None or "Traceback" not in inner[1]:
        return output.strip()
    ours = r'  File "(?:/0/|<frozen importlib|/python/importlib/)[^\n]*\n(?:    [^\n]*\n)*'
    return re.sub(r'File "/\d+/', 'File "', re.sub(ours, "", inner[1])).strip()


def main() -> None:
    if len(sys.argv) not in (2, 3):
        sys.exit("usage: python3 build.py OUT.wasm [MODULE]")
    project = read_project()
    module = sys.argv[2] if len(sys.argv) == 3 else project.get("tool", {}).get("ondue", {}).get("module", "app")
    install(project)
    out = Path(sys.argv[1])
    out.parent.mkdir(parents=True, exist_ok=True)
    componentize(module, out)


if __name__ == "__main__":
    main()
