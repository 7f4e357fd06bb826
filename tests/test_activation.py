"""The installed start-up hook, in real child processes, against a fake `tensorrt_llm`."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from tests import fixtures

# Replaces the modules that hold the two steps, so that the hook's own table is what is tested.
RECORDER = """
import sys, types

events, failing = [], set()

def step(module, function, event):
    def run():
        events.append(event)
        if event in failing:
            raise RuntimeError(f"the {event} step broke")

    sys.modules[module] = types.ModuleType(module)
    setattr(sys.modules[module], function, run)

step("trtllm_qwen35.hosts.adapters.table", "adapt_transformers", "before")
step("trtllm_qwen35.engines.registration", "register_pytorch", "after")
"""
ALL_EVENTS = ["before", "host", "after"]


@pytest.fixture
def run(tmp_path):
    """Runs a script and returns its `result`, with what it wrote to standard error."""
    (tmp_path / "recorder.py").write_text(RECORDER)
    (tmp_path / "tensorrt_llm").mkdir()
    (tmp_path / "tensorrt_llm" / "__init__.py").write_text("import recorder; recorder.events.append('host')")
    (tmp_path / "tensorrt_llm" / "data.txt").write_text("packaged")

    def run(code, **env):
        script = tmp_path / "script.py"
        ending = "\nif __name__ == '__main__':\n    import json; print(json.dumps(result))"
        script.write_text(textwrap.dedent(code) + ending)
        child = subprocess.run([sys.executable, script], env=os.environ | env, capture_output=True, text=True)
        assert child.returncode == 0, child.stderr
        return json.loads(child.stdout), child.stderr

    return run


def test_steps_surround_the_import(run):
    assert run("import recorder, tensorrt_llm; result = recorder.events") == (ALL_EVENTS, "")


def test_steps_run_once(run):
    events, _ = run("""
        import importlib, recorder, tensorrt_llm, trtllm_qwen35
        importlib.reload(tensorrt_llm)
        trtllm_qwen35.register()
        result = recorder.events
    """)
    assert events == [*ALL_EVENTS, "host"]


def test_finding_the_host_activates_nothing(run):
    result, _ = run("""
        import importlib.util, recorder
        assert importlib.util.find_spec("tensorrt_llm")
        result = [list(recorder.events), recorder.events]
        import tensorrt_llm
    """)
    assert result == [[], ALL_EVENTS]


def test_switch_turns_the_extension_off(run):
    code = "import recorder, tensorrt_llm, trtllm_qwen35; trtllm_qwen35.register(); result = recorder.events"
    assert run(code, TRTLLM_QWEN35="0") == (["host"], "")


@pytest.mark.parametrize("step", ["before", "after"])
def test_failing_step_is_logged_and_the_import_goes_on(run, step):
    events, log = run(f"""
        import recorder
        recorder.failing.add({step!r})
        import tensorrt_llm
        result = recorder.events
    """)
    assert events == ALL_EVENTS
    assert "could not be activated" in log and f"the {step} step broke" in log


def test_hosts_own_failure_is_its_own(run, tmp_path):
    (tmp_path / "tensorrt_llm" / "__init__.py").write_text("raise ImportError('no libcuda')")
    result, _ = run("""
        import recorder
        try:
            import tensorrt_llm
        except ImportError as error:
            result = [str(error), recorder.events]
    """)
    assert result == ["no libcuda", ["before"]]


def test_host_keeps_its_real_loader(run):
    result, _ = run("""
        import importlib.resources, recorder, tensorrt_llm as host
        data = importlib.resources.files(host).joinpath("data.txt").read_text()
        result = [type(host.__loader__).__name__, type(host.__spec__.loader).__name__, data]
    """)
    assert result == ["SourceFileLoader", "SourceFileLoader", "packaged"]


def test_register_catches_up_where_the_hook_did_not_run(run):
    events, _ = run("""
        import sys, recorder, trtllm_qwen35
        sys.meta_path[:] = [f for f in sys.meta_path if type(f).__module__ != "trtllm_qwen35.activation"]
        import tensorrt_llm
        trtllm_qwen35.register()
        result = recorder.events
    """)
    assert events == ["host", "before", "after"]


def test_spawned_worker_is_activated(run):
    result, _ = run("""
        import multiprocessing, recorder

        def worker():
            import tensorrt_llm
            return recorder.events

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                result = {"worker": pool.apply(worker), "parent": recorder.events}
    """)
    assert result == {"worker": ALL_EVENTS, "parent": []}


def test_plain_start_loads_only_the_hook(run):
    modules, _ = run("import sys; result = sorted(m for m in sys.modules if m.startswith('trtllm'))")
    assert modules == ["trtllm_qwen35", "trtllm_qwen35.activation"]


def test_hook_imports_nothing_beyond_site(tmp_path):
    """Under -S, since another package's .pth file might import a module first and hide ours."""
    (tmp_path / "other.pth").write_text("# loads the text codec that any .pth file needs\n")
    code = f"""
        import site, sys
        site.addpackage({str(tmp_path)!r}, "other.pth", set())
        before = {{*sys.modules, *sys.builtin_module_names}}
        site.addpackage(".", "trtllm_qwen35.pth", set())
        print(*sorted(set(sys.modules) - before))
    """
    command = [sys.executable, "-S", "-c", textwrap.dedent(code)]
    added = subprocess.check_output(command, cwd=fixtures.REPOSITORY, text=True).split()
    assert added == ["trtllm_qwen35", "trtllm_qwen35.activation"]


def test_opening_a_checkpoint_imports_no_engine(run):
    result, _ = run(f"""
        import sys, trtllm_qwen35
        checkpoint = trtllm_qwen35.open_checkpoint({str(fixtures.made("dense-vlm-nvfp4-mlp"))!r})
        engines = {{"torch", "transformers", "tensorrt_llm"}} & set(sys.modules)
        result = [checkpoint.has_vision, sorted(engines)]
    """)
    assert result == [True, []]
