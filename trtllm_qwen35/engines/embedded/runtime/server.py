"""Starts the embedded server on one checkpoint."""

import errno
import signal
import socket
from importlib.util import find_spec
from typing import Any

from ....checkpoint import cached_checkpoint
from ....checkpoint.chat_template import given_template
from ....checkpoint.files import find_folder, first_line
from ....checkpoint.generation_config import read_generation_config
from ....findings import Qwen35Error, log, note, refusal, warning
from ....layers.tower import tower_class
from ....planning.plan import Plan
from ....planning.snapshots import pool_slabs
from ....reuse.turns import Headers
from ....sampling.vocabulary import VocabularySource, cached_vocabulary
from .conversation import MOST_SNAPSHOTS, Conversation, continues_prompts
from .model import check_checkpoint, load_model, require_transformers
from .placement import best_device
from .vision import ImageReader

_PACKAGES = ("prometheus_client", "starlette", "uvicorn")
_SECONDS_TO_SEND = 2


def require_packages() -> None:
    require_transformers()
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        fix = 'pip install ".[embedded]" in a clone of trtllm-qwen35'
        raise refusal("package-missing", f"the embedded server needs {', '.join(missing)}", fix)


def _check_address(host: str, port: int) -> None:
    """Refuses an unavailable address now. The server would find out only after the weights have loaded."""
    failures: list[OSError] = []
    addresses = []
    try:
        addresses = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as cause:
        failures.append(OSError(first_line(cause)))
    for family, *_, address in addresses:
        try:
            socket.create_server(address, family=family).close()
        except OSError as cause:
            failures.append(cause)
    # `localhost` may list an IPv6 address that the machine lacks.
    taken = [failure for failure in failures if failure.errno == errno.EADDRINUSE]
    if taken or len(failures) >= len(addresses):
        message = f"can't listen on {host}:{port}: {(taken or failures)[0]}"
        raise refusal("address-unavailable", message, "choose another --port or --host")


def _conversation(plan: Plan, model: Any, headers: Headers) -> Conversation | None:
    if not (capacity := min(sum(pool_slabs(plan)), MOST_SNAPSHOTS)):
        return None
    if not continues_prompts(model):
        message = "prefix reuse is off, because this Transformers can't go on from a recurrent state"
        log([note("block-reuse", message, "pip install --upgrade transformers")])
        return None
    return Conversation(model, headers, capacity)


def serve(source: str, host: str, port: int, chat_template: str | None = None) -> None:
    """Serve until stopped. The port opens once the model has loaded."""
    require_packages()
    import uvicorn

    from ....api.routes import make_app
    from ....api.service import Service
    from .generator import EmbeddedGenerator

    _check_address(host, port)
    checkpoint = cached_checkpoint(find_folder(source))
    plan, _ = check_checkpoint(checkpoint)
    no_images = plan.why_no_images
    if not no_images:
        tower_class()
    defaults, config = read_generation_config(checkpoint.folder), checkpoint.config
    tokens = VocabularySource(str(checkpoint.folder), config.vocab_size, checkpoint.stop_token_ids)
    vocabulary = cached_vocabulary(tokens)
    template = given_template(chat_template) if chat_template else vocabulary.chat_template
    if not template:
        message = "there is no chat template, so chat requests will fail"
        fix = "for a chat model, copy chat_template.jinja from the original"
        log([warning("template-missing", message, fix, checkpoint.folder)])
    # uvicorn raises its signal again after shutting down.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        model = load_model(checkpoint.folder, device=best_device())
        images = no_images or ImageReader(checkpoint, model)
        conversation = _conversation(plan, model, Headers.of(vocabulary.encode))
        generator = EmbeddedGenerator(model, tokens, config.longest_context, images, conversation)
        service = Service(source, generator, vocabulary, defaults, template)
        patience = service.shutdown_seconds + _SECONDS_TO_SEND
        uvicorn.run(make_app(service), host=host, port=port, timeout_graceful_shutdown=patience)
    except KeyboardInterrupt:
        return
    except Qwen35Error:
        raise
    except RuntimeError as cause:
        fix = "if the GPU's memory ran out, set CUDA_VISIBLE_DEVICES= to run on the CPU"
        raise refusal("engine-failed", first_line(cause), fix, checkpoint.folder) from cause
