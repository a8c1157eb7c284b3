"""What users install: the wheel, the repository through pip, and `cmake --install`."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import BUILD, ROOT, pids_of, wait_for
from test_examples import cnn

import paceline

UV = ["env", "UV_SYSTEM_CERTS=1", Path(sys.executable).with_name("uv")]
OF_EVERY_LINUX = re.compile(r"lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+)\.so")


def output_of(*words, **settings):
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def built_wheel(_):
    (wheel,) = (ROOT / "build/dist").glob("*.whl")
    assert "-py3-none-" in wheel.name
    return wheel.as_uri()


def repository(folder):
    """Of the files as they are now, committed or not."""
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns("build", ".git", "_native"))
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "test"]):
        output_of("git", *words, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (built_wheel, "torch"),
        (built_wheel, "paddle"),
        pytest.param(repository, "torch", marks=pytest.mark.full),
    ],
)
def test_a_fresh_environment_trains_and_survives_a_kill(lab, tmp_path, data, source, name):
    home = tmp_path / "environment"
    output_of(*UV, "venv", "--python", sys.executable, home)
    wanted = f"paceline[{name}] @ {source(tmp_path / 'source')}"
    output_of(*UV, "pip", "install", "--python", home, wanted)

    (native,) = home.glob("lib/*/site-packages/paceline/_native")
    for program in ("paceline", "libpaceline.so"):
        for library, path in re.findall(r"(\S+) => (\S+)", output_of("ldd", native / program)):
            assert OF_EVERY_LINUX.match(library) or Path(path).parent == native

    lab.paceline = home / "bin/paceline"
    process = lab.run(workers=2, program=[home / "bin/python", *cnn(name, data)[1:]])
    lab.kill(pids_of(lab.wait_training(2))["n0.1"])
    lab.wait_event("worker_joined")
    wait_for(lambda: "epoch 1:" in process.out, "two epochs")
    process.press_ctrl_c()
    assert "best validation accuracy" in process.wait().out
    assert not lab.events("replica_drift")


def test_the_package_imports_no_framework_and_is_typed(lab):
    check = "import paceline, sys; assert not {'torch', 'paddle'} & sys.modules.keys()"
    output_of(sys.executable, "-c", check)
    assert Path(paceline.__file__).with_name("py.typed").exists()
    assert paceline.__version__ in output_of(sys.executable, "-m", "paceline", "--version")


def test_the_documented_c_program_builds_against_an_installation(lab, tmp_path, monkeypatch):
    prefix = tmp_path / "prefix"
    output_of("cmake", "--install", BUILD, "--prefix", prefix)
    page = (ROOT / "docs/c-api.md").read_text()
    for language, name in (("c", "line.c"), ("cmake", "CMakeLists.txt")):
        (tmp_path / name).write_text(re.search(f"```{language}\n(.*?)```", page, re.S)[1])
    monkeypatch.chdir(tmp_path)
    output_of("cmake", "-G", "Ninja", "-B", "made", f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", "made")
    (library,) = prefix.rglob("libpaceline.so")
    monkeypatch.setenv("PKG_CONFIG_PATH", str(library.with_name("pkgconfig")))
    flags = output_of("pkg-config", "--cflags", "--libs", "paceline").split()
    output_of("cc", "line.c", "-o", "line", *flags, f"-Wl,-rpath,{library.parent}")

    assert output_of(tmp_path / "made/line") == "y = 3.00 x + 1.00\n"
    lab.paceline = prefix / "bin/paceline"
    assert lab.run(nodes=2, program=[tmp_path / "line"]).wait().out == "y = 3.00 x + 1.00\n"
