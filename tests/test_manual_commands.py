"""Each command in the manual's shell blocks is run as written, with real files for its placeholders."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig

import pytest

from tests.check.support import skeletons
from tests.fixtures import REPOSITORY
from tests.llama_cpp.conftest import llama_server
from tests.smoke.trained import decoded_example
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL
from trtllm_qwen35.cli import main
from trtllm_qwen35.commands.selftest.server_process import running

__all__ = ["llama_server"]

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
BLOCKS = [
    block for page in PAGES for block in re.findall(r"```(sh|console)\n(.*?)```", page.read_text(), re.S)
]
TRANSCRIPTS = [text for kind, text in BLOCKS if kind == "console"]
COMMANDS = sorted(
    {line for kind, text in BLOCKS if kind == "sh" for line in text.replace("\\\n", " ").splitlines()}
)
# tests/test_installation.py runs pip, and the Makefile runs conda's command and is itself run by CI.
RUN_ELSEWHERE = re.compile(r"pip install|conda install|make test")
NEEDS_A_GPU = re.compile(r"trtllm-serve|trtllm-qwen35 serve .*--backend pytorch")
RUNNABLE = [
    command for command in COMMANDS if not (RUN_ELSEWHERE.match(command) or NEEDS_A_GPU.match(command))
]
SERVERS = [command for command in RUNNABLE if command.startswith("trtllm-qwen35 serve")]
ADDRESS = re.compile(r"\bURL\b|http://(?:localhost|127.0.0.1):8000")
CLIENTS = [command for command in RUNNABLE if ADDRESS.search(command)]
OTHERS = [command for command in RUNNABLE if command not in SERVERS + CLIENTS]


@pytest.fixture(scope="module")
def placeholders(tmp_path_factory):
    from tests.convert.test_lora import merge, trained

    folder = tmp_path_factory.mktemp("placeholders")
    base = decoded_example(folder / "BASE")
    trained(base, folder / "ADAPTER", target_modules=["q_proj", "in_proj_qkv"])
    assert merge(folder / "ADAPTER", folder / "MERGED", base).exit_code == 0
    return list(folder.iterdir())


@pytest.fixture(autouse=True)
def users_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in ("CKPT", "EXPORT"):
        (tmp_path / name).symlink_to(EXAMPLE_MODEL)


def output_of(command):
    done = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("command", [command for command in COMMANDS if command.startswith("trtllm-qwen35")])
def test_commands_have_only_flags_that_exist(command):
    name = command.split()[1]
    known = {flag for parameter in main.commands[name].params for flag in parameter.opts}
    if name != "serve":  # It passes the host's flags on.
        assert set(re.findall(r"--[\w-]+", command.partition("#")[0])) <= known


@pytest.mark.parametrize("transcript", TRANSCRIPTS, ids=lambda text: text.partition("\n")[0])
def test_commands_print_what_is_shown(transcript):
    command, *shown = transcript.removeprefix("$ ").splitlines()
    command = re.sub(r"nvidia/(\S+)", lambda found: str(*skeletons(f"nvidia-{found[1]}")), command)
    printed = output_of(command).splitlines()
    assert [line for line in shown if line not in printed] == []


@pytest.mark.slow
@pytest.mark.parametrize("command", OTHERS)
def test_commands_succeed(command, placeholders, tmp_path):
    for folder in placeholders:
        (tmp_path / folder.name).symlink_to(folder)
    output_of(command)


@pytest.mark.slow
@pytest.mark.parametrize("command", SERVERS)
def test_servers_start_and_answer_the_clients(command, request):
    if "llama.cpp" in command:
        request.getfixturevalue("llama_server")
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")
    with running(shlex.split(command.removesuffix("&")), 300) as server:
        for client in CLIENTS:
            is_curl = client.startswith("curl")
            if is_curl or command.endswith("&"):
                assert ("Paris" if is_curl else "smoke passed") in output_of(ADDRESS.sub(server.url, client))
