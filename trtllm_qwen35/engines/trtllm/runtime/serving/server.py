"""Puts our routes in the host's `OpenAIServer`. The server of another model is left as it is."""

from collections.abc import Callable
from typing import Any

from .....checkpoint.files import first_line
from .....findings import Qwen35Error, logger
from ..llm_api import OurModel, our_model
from .registration import no_routes, require_routes


def _mount_routes(server: Any, llm: Any, model: OurModel) -> None:
    from .....api.routes import mount
    from .....api.service import Service
    from .....sampling.vocabulary import Vocabulary
    from .generator import HostGenerator

    vocabulary = Vocabulary(model.vocabulary)
    given = getattr(server, "chat_template", None)  # 1.2.0rc1 has no such flag.
    template = given or vocabulary.chat_template
    generator = HostGenerator(server, llm, model)
    mount(Service(server.model, generator, vocabulary, model.generation_config, template), server.app)


def add_routes(original: Callable[..., Any], server: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps the server's constructor, whose first argument later hosts have renamed."""
    original(server, *args, **kwargs)
    llm = next((given for given in (*args, *kwargs.values()) if our_model(given)), None)
    model = our_model(llm)
    if model is None or not model.uses_our_sampler:
        return
    require_routes()
    try:
        _mount_routes(server, llm, model)
    except Qwen35Error:
        raise
    except Exception as cause:
        raise no_routes(f"{type(cause).__name__}: {first_line(cause)}") from cause
    logger.info("the generating routes are ours, and parse replies as the chat template requires")
