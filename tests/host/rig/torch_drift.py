"""AutoDeploy was written for torch 2.8 or 2.9. These let its export and matchers run on a later one."""

import functools
import inspect

import torch

from . import hooks

_AUTODEPLOY = "tensorrt_llm._torch.auto_deploy"


def _export_without_guards(_):
    """The guards are a submodule, which the host's graph passes don't expect."""
    module = torch.export.ExportedProgram.module
    if "check_guards" in inspect.signature(module).parameters:
        torch.export.ExportedProgram.module = functools.partialmethod(module, check_guards=False)


def _register_patterns_as_before(matcher):
    register = matcher.register_replacement

    def register_replacement(*, search_fn, example_inputs, trace_fn, **kwargs):
        return register(
            search_fn=search_fn,
            example_inputs=[None] * len(inspect.signature(search_fn).parameters),
            trace_fn=lambda function, args, get_decomp_fn=None: trace_fn(function, args),
            **kwargs,
        )

    matcher.register_replacement = register_replacement


def install():
    hooks.after_import(f"{_AUTODEPLOY}.export.export", _export_without_guards)
    hooks.after_import(f"{_AUTODEPLOY}.utils.pattern_matcher", _register_patterns_as_before)
