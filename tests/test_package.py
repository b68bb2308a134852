import sysconfig
import venv
import zipfile
from pathlib import Path
from subprocess import run

from paths import ROOT

EXCLUDED_PREFIXES = (
    "executorch",
    "onnx",
    "torch",
    "opconform",
    "_editable",
    "_opconform",
    "__pycache__",
)


def test_wheel_works_without_runtimes_and_shadows_no_user_package(python, tmp_path):
    build_result = python("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", ROOT)
    assert build_result.exit_code == 0, build_result.stderr
    (wheel,) = tmp_path.glob("opconform-*.whl")
    wheel_paths = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0].partition("-")[0] for name in wheel_paths} == {"opconform"}
    data_files = [
        path
        for extension in ("cpp", "h", "json")
        for path in ROOT.glob(f"adapters/*/*.{extension}")
    ]
    assert len(data_files) > 5
    assert {f"opconform/{path.relative_to(ROOT)}" for path in data_files} < set(wheel_paths)

    # Create an environment with the current packages, except opconform and the runtimes.
    venv.create(tmp_path / "env")
    (site_packages,) = tmp_path.glob("env/lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not path.name.startswith(EXCLUDED_PREFIXES):
            (site_packages / path.name).symlink_to(path)
    zipfile.ZipFile(wheel).extractall(site_packages)

    # The user's project has packages with the same names as opconform's subpackages.
    project = tmp_path / "project"
    for name in "fuzz", "reports", "conformance", "adapters":
        (project / name).mkdir(parents=True)
        (project / name / "__init__.py").write_text("MINE = True")
    (project / "test_mine.py").write_text("from fuzz import MINE\nfrom reports import MINE\n")

    for command in (
        ["opconform", "run", "--rule=*.examples", "--html=report.html"],
        ["pytest", "--pyargs", "opconform.conformance", "--opconform-rule=*.examples"],
        ["opconform", "init", "--suite=allowlist"],
        ["pytest", "--opconform-cases=50"],
    ):
        process = run(
            [tmp_path / "env/bin/python", "-m", *command], cwd=project, capture_output=True
        )
        assert process.returncode == 0, process.stdout + process.stderr


def test_top_level_directories_are_not_importable(python):
    assert "No module named 'fuzz'" in python("-c", "import fuzz").stderr
