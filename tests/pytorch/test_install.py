"""Each way to install the package, outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
QUICK = ["-Csetup-args=-Doptimization=0", "-Csetup-args=-Dcuda=disabled"]
PROGRAM = """
import sys, torch, spillway
assert spillway.__file__.startswith(sys.argv[1]), spillway.__file__
model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(16)))
expected = model(torch.ones(128))
store = spillway.Store("256KiB", swap_dirs=["."])
assert torch.equal(store.offload(model)(torch.ones(128)), expected)
assert store.stats()["bytes_read"] > 0
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install_and_use(source, folder, *options):
    site = folder / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, *options, source)
    run(sys.executable, "-c", PROGRAM, site, cwd=folder, env=os.environ | {"PYTHONPATH": str(site)})
    assert (site / "spillway/py.typed").exists()
    return site


@pytest.fixture
def repository(tmp_path):
    """The working tree, committed."""
    copy = tmp_path / "repository"
    for name in ("include", "subprojects", "examples/pytorch"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True)
    for name in ("LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    git = "git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "-m", "All")
    return copy


def test_wheel(tmp_path):
    if "SPILLWAY_WHEELS" not in os.environ:
        pytest.skip("`./dev pytorch test` builds the wheel")
    (wheel,) = Path(os.environ["SPILLWAY_WHEELS"]).glob("*.whl")
    assert all(name.startswith("spillway") for name in zipfile.ZipFile(wheel).namelist())
    site = install_and_use(wheel, tmp_path)
    for library in site.glob("spillway/*.so"):
        assert "torch" not in run("readelf", "--dynamic", library)
    if shutil.which("nvcc"):
        run(sys.executable, "-c", "import spillway._cuda", cwd=site)


def test_sdist(repository, tmp_path):
    package = repository / "examples/pytorch"
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "-o", tmp_path, package)
    shutil.rmtree(repository)
    install_and_use(*tmp_path.glob("*.tar.gz"), tmp_path, "--no-build-isolation", *QUICK)


def test_git_url(repository, tmp_path):
    install_and_use(f"git+{repository.as_uri()}#subdirectory=examples/pytorch", tmp_path, *QUICK)
