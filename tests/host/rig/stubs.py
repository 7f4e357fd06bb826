"""Placeholders for compiled and GPU-only packages, which the host names far more often than it uses."""

import datetime
import importlib.machinery
import importlib.util
import sys
import time
import types
import weakref

from . import hooks

# One C extension, which the host imports under two names.
_RAW_REFERENCES = (
    "kv_cache_manager_v2.rawref._rawref",
    "tensorrt_llm.runtime.kv_cache_manager_v2.rawref._rawref",
)
NATIVE = (
    "cuda",
    "flashinfer",
    "mpi4py",
    "tensorrt",
    "tensorrt_llm._torch.custom_ops.cute_dsl_custom_ops",  # kernels written in CuTe DSL
    "tensorrt_llm.bindings",
    "tensorrt_llm.deep_ep",
    "tensorrt_llm.deep_gemm",
    *_RAW_REFERENCES,
)
# Imported by the host for features that the rig never reaches. A real installation is preferred.
UNUSED = (
    "datasets",
    "etcd3",
    "graphviz",
    "h5py",
    "lark",
    "llguidance",
    "llist",
    "mistral_common",
    "onnx",
    "onnx_graphsurgeon",
    "onnxscript",
    "pandas",
    "partial_json_parser",
    "sentencepiece",
    "soundfile",
    "torchvision",
)

_objects = {}


def provide(dotted_name, value):
    """Put a working stand-in where a placeholder would be."""
    _objects[dotted_name] = value


def _lookup(parent, name):
    dotted_name = f"{parent}.{name}"
    if dotted_name not in _objects:
        if name.startswith("_"):
            raise AttributeError(dotted_name)
        _objects[dotted_name] = _PlaceholderType(name, (_Placeholder,), {"__module__": parent})
    return _objects[dotted_name]


class _PlaceholderType(type):
    """Placeholders are classes, as those can be subclassed, called, annotated with, hashed and pickled."""

    @property
    def __members__(cls):
        return {}

    def __getattr__(cls, name):
        if not _is_stubbed(cls.__module__):
            raise AttributeError(name)
        return _lookup(f"{cls.__module__}.{cls.__name__}", name)


class _Placeholder(metaclass=_PlaceholderType):
    def __init__(self, *args, **kwargs):
        self.__dict__.update(kwargs)

    def __getattr__(self, name):
        return getattr(type(self), name)


class _Module(types.ModuleType):
    def __getattr__(self, name):
        return _lookup(self.__name__, name)

    def __setattr__(self, name, value):
        # `import a.b` would otherwise give `a.b` a second identity.
        if not isinstance(value, _Module):
            super().__setattr__(name, value)


_roots = list(NATIVE)


def use_the_real(package):
    _roots.remove(package)


def _is_stubbed(module_name):
    return any(module_name == root or module_name.startswith(f"{root}.") for root in _roots)


class _Finder:
    def find_spec(self, name, path=None, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if _is_stubbed(name) else None

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        pass


def install():
    # Transformers notes on import which packages exist, and must not take placeholders for them.
    import transformers.utils.import_utils  # noqa: F401

    _roots.extend(name for name in UNUSED if importlib.util.find_spec(name) is None)
    if "mistral_common" in _roots:  # Transformers' wrapper can't be imported without it
        _roots.append("transformers.tokenization_mistral_common")
    hooks.add_finder(_Finder())
    sys.modules["cuda.tile"] = None  # optional: with a placeholder, the host would look for its compiler
    for module in _RAW_REFERENCES:  # its classes are subscripted in annotations
        provide(f"{module}.ref", weakref.ref)
        provide(f"{module}.ReferenceType", weakref.ref)
    provide("tensorrt.__version__", "10.13.0")
    provide("tensorrt_llm.bindings.steady_clock_now", _steady_clock_now)


def _steady_clock_now():
    return datetime.timedelta(seconds=time.monotonic())
