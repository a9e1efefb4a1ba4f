"""Set up this checkout in .venv, then run a job or the tests. It needs only Python and pip.

python start.py [option=value ...]     as python -m pipeline
python start.py --test [pytest's arguments]
"""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"


def device_extras() -> list[str]:
    """The build of MLX that suits this machine."""
    if sys.platform != "linux":
        return []
    if not shutil.which("nvidia-smi"):
        return ["cpu"]
    report = subprocess.run(["nvidia-smi"], capture_output=True, text=True).stdout
    found = re.search(r"CUDA Version: (\d+)", report)
    return [f"cuda{min(int(found[1]), 13)}"] if found and int(found[1]) >= 12 else ["cpu"]


def install(extras: list[str]) -> None:
    """Skipped once these extras of this pyproject.toml are in place."""
    wanted, mark = (ROOT / "pyproject.toml").read_bytes(), VENV / "-".join(["installed", *extras])
    if mark.exists() and mark.read_bytes() == wanted:
        return
    print(f"Installing into {VENV}", *extras, file=sys.stderr)
    # The pip at hand does the work, since some distributions ship Python without ensurepip.
    venv.create(VENV, symlinks=True)
    project = f"{ROOT}[{','.join(extras)}]" if extras else str(ROOT)
    pip = [sys.executable, "-m", "pip", "--python", str(PYTHON)]
    if subprocess.run([*pip, "install", "--quiet", "--editable", project]).returncode:
        sys.exit("error: pip could not install the project")
    mark.write_bytes(wanted)


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] == ["--test"]:
        install([*device_extras(), "dev"])
        os.chdir(ROOT)
        os.execv(PYTHON, [str(PYTHON), "-m", "pytest", *arguments[1:]])
    install(device_extras())
    os.execv(PYTHON, [str(PYTHON), "-m", "pipeline", *arguments])


if __name__ == "__main__":
    main()
