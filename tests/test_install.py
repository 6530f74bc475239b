"""Installs the project as users do, away from the checkout. Slow: `make test-install` runs these."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def install_and_demo(source, folder, **environment):
    """The installed names, and the demo's output. Dependencies are borrowed from this environment."""
    site = folder / "site"
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir", "--target", site
    run(*pip, source, env={**os.environ, **environment})
    # -S skips the .pth file that points at the checkout.
    path = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    demo = run(
        sys.executable, "-S", "-m", "opfuse", "demo", cwd=folder, env={**os.environ, "PYTHONPATH": path}
    )
    # Of the C++ source, only the twin's stand-in is installed.
    sources = {file for file in site.rglob("*") if file.suffix in (".cpp", ".h") or file.is_symlink()}
    standin = [file for file in (ROOT / "opfuse/ascend/twin/standin").rglob("*") if file.is_file()]
    assert sources == {site / file.relative_to(ROOT) for file in standin}
    return {each.name.split("-")[0] for each in site.iterdir()} - {"bin"}, demo


def test_a_wheel_built_from_the_sdist(tmp_path):
    unoptimised = {**os.environ, "SKBUILD_CMAKE_BUILD_TYPE": "None"}  # which compiles sooner
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT, env=unoptimised)
    # A kernel that the sdist lacked would not fail the build, which takes the folders that it finds.
    with tarfile.open(next((tmp_path / "dist").glob("*.tar.gz"))) as sdist:
        packed = {name.partition("/")[2] for name in sdist.getnames()}
    assert packed >= {file.relative_to(ROOT).as_posix() for file in (ROOT / "custom_ops").rglob("*.cpp")}
    names, demo = install_and_demo(next((tmp_path / "dist").glob("*.whl")), tmp_path)
    assert names == {"opfuse"}
    assert "on the native back end" in demo.stdout


@pytest.mark.skipif(not (ROOT / ".git").exists() or not shutil.which("git"), reason="needs a git checkout")
def test_a_git_url_without_a_compiler(tmp_path):
    names, demo = install_and_demo(f"git+{ROOT.as_uri()}", tmp_path, CXX="/no/such/compiler")
    assert names == {"opfuse"}
    assert "on the portable back end" in demo.stdout


def test_a_broken_compiler(tmp_path):
    _, demo = install_and_demo(ROOT, tmp_path, CXX="false")
    assert "on the portable back end" in demo.stdout
    assert "without its kernel library" in demo.stderr
