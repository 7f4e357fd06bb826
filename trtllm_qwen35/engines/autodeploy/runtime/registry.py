"""The factory and transforms that we add to AutoDeploy. `hosts.patch_table` lists what we wrap."""

from tensorrt_llm._torch.auto_deploy.models.factory import ModelFactoryRegistry
from tensorrt_llm._torch.auto_deploy.transform.interface import TransformRegistry

from . import factory, transforms


def register_all() -> None:
    ModelFactoryRegistry.register(factory.NAME)(factory.Qwen35Factory)
    for name, step in transforms.STEPS.items():
        TransformRegistry.register(name)(step)
