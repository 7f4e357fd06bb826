"""The adapters against the installed Transformers and a host that is only a few files."""

import contextlib
import importlib
import subprocess
import sys
import types

import pytest
import torch
import transformers

from trtllm_qwen35 import Qwen35Error
from trtllm_qwen35.hosts import source as host
from trtllm_qwen35.hosts.adapters import export_patches, report, symbols
from trtllm_qwen35.hosts.adapters import table as adapters
from trtllm_qwen35.hosts.adapters.adapter import Adapter, Moment, State
from trtllm_qwen35.hosts.patching import replaced

LIBRARY = "a_library"


@pytest.fixture
def host_files(tmp_path, monkeypatch):
    for module in (host, report):
        monkeypatch.setattr(module, "host_folder", lambda: tmp_path)
    monkeypatch.setattr(adapters, "outcomes", {})

    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)

    return write


@pytest.fixture
def library(monkeypatch):
    monkeypatch.setitem(sys.modules, LIBRARY, types.ModuleType(LIBRARY))
    return sys.modules[LIBRARY]


@pytest.mark.parametrize(
    ("source", "needed"),
    [
        (f"from {LIBRARY} import gone", True),
        (f"from {LIBRARY} import (kept,\n    gone)", True),
        (f"from {LIBRARY} import \\\n    gone", True),
        (f"from {LIBRARY} import (kept)\ngone = 1", False),
        (f"from {LIBRARY} import gone_too", False),
        (f"try:\n    from {LIBRARY} import gone\nexcept ImportError:\n    gone = None", False),
    ],
)
def test_only_an_unguarded_import_needs_a_stand_in(host_files, library, source, needed):
    host_files("model.py", source)
    adapter = symbols.removed(f"{LIBRARY}.gone", ("absent.py", "model.py"))
    assert adapter.probe() is needed
    library.gone = object()
    assert not adapter.probe()


def test_stand_in_with_no_successor_raises_when_used(library):
    symbols.removed(f"{LIBRARY}.gone", ()).adapt()
    with pytest.raises(Qwen35Error, match=r"transformers-too-new.*gone was removed"):
        library.gone(1, size=2)


def test_parameter_stand_ins_agree_with_transformers():
    config = transformers.LlamaConfig(vocab_size=8, hidden_size=8, num_attention_heads=1, num_hidden_layers=0)
    model = transformers.LlamaModel(config).to("meta", torch.bfloat16)
    model.counter = torch.nn.Parameter(torch.zeros(1, dtype=torch.int8, device="meta"), requires_grad=False)
    assert (symbols.parameter_dtype(model), symbols.parameter_device(model)) == (model.dtype, model.device)


@pytest.mark.parametrize(("arguments", "collides"), [("", True), (", exist_ok=True", False)])
def test_model_types(host_files, arguments, collides):
    host_files("_torch/models/modeling_qwen3_next.py", f'\nAutoConfig.register("qwen3_next", C{arguments})')
    assert adapters.ADAPTERS[0].probe() is collides


def test_report_has_each_state(host_files, monkeypatch):
    table = (
        Adapter("fine", "a", Moment.BEFORE_HOST, lambda: False, lambda: pytest.fail("it was not needed")),
        Adapter("broken", "b", Moment.BEFORE_HOST, lambda: True, lambda: {}["key"]),
        Adapter("mended", "c", Moment.BEFORE_HOST, lambda: True, lambda: "done"),
        Adapter("later", "d", Moment.AFTER_AUTODEPLOY, lambda: True, lambda: "done"),
    )
    monkeypatch.setattr(adapters, "ADAPTERS", table)
    adapters.adapt_transformers()
    assert [(row.name, row.state, row.detail) for row in report.describe()] == [
        ("fine", State.NOT_NEEDED, ""),
        ("broken", State.CANNOT_ADAPT, "KeyError: 'key'"),
        ("mended", State.ADAPTED, "done"),
        ("later", State.NOT_NEEDED, "this TensorRT-LLM has no AutoDeploy"),
    ]


def test_report_with_no_host_loads_no_library():
    code = (
        "import sys; from trtllm_qwen35.hosts.adapters.report import describe; "
        "print({row.detail for row in describe()}, {'torch', 'transformers'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == (
        "{'TensorRT-LLM is not installed'} set()\n"
    )


def test_classes_are_restored_after_a_failure_half_way():
    class Base:
        def inherited(self): ...

    class Child(Base):
        @staticmethod
        def own(): ...

    before = dict(vars(Child))
    changes = [(Child, "own", 1), (Child, "inherited", 2), (Child, "new", 3), (int, "immutable", 4)]
    with pytest.raises(TypeError), replaced(changes):
        pytest.fail("the last change can't be made")
    assert dict(vars(Child)) == before


def test_bamba_mixer_gets_its_arguments_by_their_real_names():
    modeling, seen = importlib.import_module(export_patches.BAMBA), []

    def exportable(mixer, states, cache_params, attention_mask):
        seen.append((states, cache_params, attention_mask))
        return states

    mixer = modeling.BambaMixer(transformers.BambaConfig(hidden_size=8, mamba_n_heads=2, mamba_d_state=2), 0)
    states, mask, before = torch.ones(1, 3, 8), torch.ones(1, 3), dict(vars(modeling.BambaMixer))
    with replaced(export_patches.bamba_changes(modeling, exportable)):
        assert mixer(states, attention_mask=mask) is states
        with pytest.raises(Qwen35Error, match="only with use_cache=False"):
            mixer(states, object())
    assert seen == [(states, None, mask)] and dict(vars(modeling.BambaMixer)) == before


class PatchError(Exception):
    pass


class ContextManagerPatch:
    def __enter__(self):
        self.context = self.init_context_manager()
        self.context.__enter__()

    def __exit__(self, *exception):
        self.context.__exit__(None, None, None)


@pytest.mark.parametrize("fails", [False, True])
def test_qwen3_next_patch_of_1_3_0rc6(monkeypatch, fails):
    """On a double of the host's registry. Its patch may fail after it has changed a class."""
    modeling = importlib.import_module(export_patches.QWEN3_NEXT)
    original = modeling.Qwen3NextGatedDeltaNet.forward

    @contextlib.contextmanager
    def hosts_patch():
        modeling.Qwen3NextGatedDeltaNet.forward = None
        if fails:
            raise PatchError
        yield
        modeling.Qwen3NextGatedDeltaNet.forward = original

    patches = {"hf_qwen3_next_gdn": hosts_patch}
    registry = types.SimpleNamespace(
        has=patches.__contains__,
        create_patch=lambda key, config: patches[key](),
        register=lambda key: lambda patch: patches.update({key: patch}),
    )
    interface = types.SimpleNamespace(
        ExportPatchRegistry=registry, ExportPatchError=PatchError, ContextManagerPatch=ContextManagerPatch
    )
    monkeypatch.setitem(sys.modules, f"{host.AUTODEPLOY}.export.interface", interface)
    monkeypatch.setattr(adapters, "outcomes", {})
    adapters.adapt_export_patches()
    assert modeling.Qwen3NextGatedDeltaNet.forward is original
    assert adapters.outcomes["bamba export patch"].state is State.NOT_NEEDED
    state = adapters.outcomes["hf_qwen3_next_gdn export patch"].state
    assert (state, patches["hf_qwen3_next_gdn"] is hosts_patch) == (
        (State.ADAPTED, False) if fails else (State.NOT_NEEDED, True)
    )
    if fails:
        with patches["hf_qwen3_next_gdn"](), pytest.raises(Qwen35Error, match="Qwen3-Next can't be exported"):
            modeling.Qwen3NextModel.forward(None)
