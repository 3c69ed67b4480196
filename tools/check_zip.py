"""Build a uv workspace with scikit-learn and pandas, and run its zip as Lambda would.

    uv run --python 3.13 tools/check_zip.py

It downloads those libraries, and takes a few minutes. Linux only.
"""

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support.emulator import MAIN, emulating  # noqa: E402
from support.plugin import confine_to_loopback  # noqa: E402
from support.runtime_client import lambda_runtime  # noqa: E402

MODELS = """
import pandas
from sklearn.linear_model import LinearRegression

def slope(factor):
    frame = pandas.DataFrame({"x": [1, 2, 3]})
    return round(LinearRegression().fit(frame, frame["x"] * factor).coef_[0]), pandas.__file__
"""
APP = """
import durable_parallel as dp
import models
from durable_runtime import durable

@dp.remote
def slope(factor):
    return models.slope(factor)

@durable
def handler(event, ctx):
    places = dp.Processes(2), dp.Lambdas(2)
    return [dp.map_steps(ctx, slope, range(4), workers=each).results() for each in places]
"""


def build(top):
    def uv(*arguments):
        env = {
            k: v
            for k, v in os.environ.items()
            if k not in ("VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT")
        }
        subprocess.run(["uv", "--quiet", *arguments], cwd=top, env=env, check=True)

    (top / "pyproject.toml").write_text('[tool.uv.workspace]\nmembers = ["app", "models"]\n')
    for name, code in {"models": MODELS, "app": APP}.items():
        uv("init", "--lib", "--vcs=none", f"--python={sys.executable}", name)
        (top / name / "src" / name / "__init__.py").write_text(code)
    uv("add", f"--python={sys.executable}", "--package=models", "scikit-learn", "pandas")
    uv("add", "--package=app", "models", *ROOT.glob("packages/durable-*"))
    arch = "x86_64" if platform.machine() == "x86_64" else "arm64"
    uv("run", "--package=app", "durable", "build", "app/src/app/__init__.py", f"--arch={arch}")
    return top / "dist" / "function.zip"


def main():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        top = Path(folder)
        with zipfile.ZipFile(built := build(top)) as archive:
            megabytes = sum(each.file_size for each in archive.infolist()) / 2**20
        shutil.unpack_archive(built, task := top / "task")
        confine_to_loopback()
        with (
            emulating({MAIN: None}, patch) as emulator,
            lambda_runtime(task, "app.handler", top / "log") as emulator.functions[MAIN],
        ):
            state, _ = emulator.execute({})
    assert "Result" in state, state
    expected = [[factor, str(task / "pandas" / "__init__.py")] for factor in range(4)]
    assert json.loads(state["Result"]) == [expected] * 2
    assert megabytes < 250
    print(f"It unzips to {megabytes:.0f} MiB, and ran on processes and on Lambdas.")


if __name__ == "__main__":
    main()
