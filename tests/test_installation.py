"""Each way of installing, in a clean environment outside the checkout."""

import importlib.metadata
import os
import shlex
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from tests.fixtures import REPOSITORY
from trtllm_qwen35.commands.selftest.server_process import running

EXAMPLE = "trtllm_qwen35/example_model/"
# A stand-in for Transformers shows that the first step ran.
FAKE_TRANSFORMERS = "class AutoConfig:\n    def register(): ...\n"
FAKE_HOST = "import sys; print('adapted:', 'transformers' in sys.modules)"


def run(*command, cwd):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
    child = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr
    return child


def build(kind, folder):
    """Through the same entry point as pip, which would also download the build backend."""
    code = f"import hatchling.build as backend; print(backend.build_{kind}({str(folder)!r}))"
    return folder / run(sys.executable, "-B", "-c", code, cwd=REPOSITORY).stdout.strip()


def test_wheel_holds_the_example_model_and_nothing_foreign(tmp_path):
    with zipfile.ZipFile(build("wheel", tmp_path)) as wheel:
        sizes = {entry.filename: entry.file_size for entry in wheel.infolist()}
    example = {name.removeprefix(EXAMPLE): size for name, size in sizes.items() if name.startswith(EXAMPLE)}
    assert {"answers.json", "config.json", "model.safetensors", "tokenizer.json"} <= set(example)
    assert sum(example.values()) < 4_000_000
    top = {name.split("/")[0] for name in sizes if ".dist-info/" not in name}
    assert top == {"trtllm_qwen35", "trtllm_qwen35.pth"}


def clean_environment(tmp_path):
    """Its Python, its pip, and its site-packages."""
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    return python, (sys.executable, "-m", "pip", "--python", python), next(home.glob("lib/*/site-packages"))


@pytest.mark.parametrize(
    "kind", ["wheel", "editable", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("sdist", "git"))]
)
def test_installs_runs_and_leaves_nothing_behind(kind, tmp_path):
    python, pip, packages = clean_environment(tmp_path)
    home, work = python.parents[1], tmp_path / "work"
    if kind == "git" and not (REPOSITORY / ".git").exists():
        pytest.skip("this is no git checkout")
    # Lends it our dependencies. Python runs no .pth file in a folder added this way, so not our hook.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    work.mkdir()
    clean = set(home.rglob("*"))

    source = f"git+{REPOSITORY.as_uri()}" if kind == "git" else build(kind, tmp_path)
    flags = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    run(*pip, "install", *flags, source, cwd=work)
    start = run(python, "-B", "-c", "import sys; print(sys.modules['trtllm_qwen35'].__file__)", cwd=work)
    assert start.stdout.startswith(str(REPOSITORY if kind == "editable" else home))
    assert start.stderr == ""
    command = (
        home / "bin" / "trtllm-qwen35",
        "smoke",
        "example",
        "--prompt",
        "What is the capital of France?",
    )
    assert "Paris" in run(*command, cwd=work).stdout
    (work / "transformers.py").write_text(FAKE_TRANSFORMERS)
    (work / "tensorrt_llm.py").write_text(FAKE_HOST)
    assert run(python, "-B", "-c", "import tensorrt_llm", cwd=work).stdout == "adapted: True\n"

    run(*pip, "uninstall", "--yes", "trtllm-qwen35", cwd=work)
    assert set(home.rglob("*")) <= clean
    after = run(python, "-c", "import tensorrt_llm", cwd=work)
    assert (after.stdout, after.stderr) == ("adapted: False\n", "")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_the_readmes_commands_without_a_gpu_serve_the_example_and_smoke_passes(kind, tmp_path, monkeypatch):
    if kind == "git" and not (REPOSITORY / ".git").exists():
        pytest.skip("this is no git checkout")
    blocks = (REPOSITORY / "README.md").read_text().split("```")
    block = next(block for block in blocks if "[embedded]" in block).splitlines()[1:]
    install, serve, smoke = (shlex.split(line, comments=True) for line in block)
    python, pip, packages = clean_environment(tmp_path)
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    # Beside a package's name, pip 23 takes no git URL without a host.
    git_url = REPOSITORY.as_uri().replace("file://", "git+file://localhost", 1)
    source = git_url if kind == "git" else build(kind, tmp_path).as_uri()
    assert install == ["pip", "install", ".[embedded]"]
    flags = ("--no-index", "--no-build-isolation", "--force-reinstall", "--no-deps")
    run(*pip, "install", *flags, f"trtllm-qwen35[embedded] @ {source}", cwd=tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    program = str(python.with_name(serve[0]))
    with running([program, *(word for word in serve[1:] if word != "&")], 300) as server:
        assert smoke[-2] == "--url"
        assert run(program, *smoke[1:-1], server.url, cwd=tmp_path).stdout.endswith("smoke passed\n")


@pytest.mark.parametrize(
    ("torch", "transformers", "numpy"),
    [
        ("2.8.0a0+34c6371d24.nv25.8", "4.56.0", "1.26.4"),
        ("2.9.1", "4.57.1", "1.26.4"),
        ("2.10.0a0+b4e4ee81d3.nv25.12", "4.57.3", "1.26.4"),
        ("2.14.0", "5.5.4", "2.3.0"),
    ],
)
def test_a_hosts_pins_stay(tmp_path, torch, transformers, numpy):
    """With no index to turn to, pip fails if it wants any other release than those that are there."""
    _, pip, packages = clean_environment(tmp_path)
    pins = {"torch": torch, "transformers": transformers, "numpy": numpy, "huggingface_hub": "0.34.0"}
    pins |= {
        "click": "8.1.7",
        "jinja2": "3.1.4",
        "pyyaml": "6.0.1",
        "regex": "2024.4.16",
        "safetensors": "0.4.3",
        "tqdm": "4.66.0",
        "gguf": "0.19.0",
        "httpx": "0.27.0",
        "packaging": "23.2",
        "nvidia_ml_py": "12.535.77",
        "psutil": "5.9.0",
        "pydantic": "2.9.0",
        "cuda_bindings": "12.9.0",
        "tabulate": "0.9.0",
        "triton": "3.3.1",
    }
    humming = importlib.metadata.distribution("humming-kernels")  # with its real requirements
    (record := packages / f"humming_kernels-{humming.version}.dist-info").mkdir()
    (record / "METADATA").write_text(humming.read_text("METADATA"))
    for name, version in pins.items():
        (record := packages / f"{name}-{version}.dist-info").mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    before = set(packages.glob("*.dist-info"))
    run(*pip, "install", "--no-index", build("wheel", tmp_path), cwd=tmp_path)
    assert [path.name.partition("-")[0] for path in before ^ set(packages.glob("*.dist-info"))] == [
        "trtllm_qwen35"
    ]
