"""The part of a `serve` command line that belongs to `trtllm-serve`."""

import click

from ..hosts.options.values import PARALLEL_FLAGS

# The host parses its own flags, so one that is missing here still reaches it. The tables tell CKPT
# from a flag's value, and let the embedded engine tell a host's flag from a typo.
_WITHOUT_VALUE = """
    --enable_attention_dp --enable_chunked_prefill --fail_fast_on_attention_window_too_large
    --trust_remote_code
""".split()  # noqa: SIM905
_WITH_VALUE = """
    --chat_template --cluster_size --config --context_parallel_size --cp_size --custom_module_dirs --ep_size
    --extra_llm_api_options --free_gpu_memory_fraction --gpus_per_node --hf_revision --kv_cache_dtype
    --kv_cache_free_gpu_memory_fraction --log_level --max_batch_size --max_beam_width --max_num_tokens
    --max_seq_len --metadata_server_config_file --moe_expert_parallel_size --num_postprocess_workers
    --pipeline_parallel_size --pp_size --reasoning_parser --revision --server_role --tensor_parallel_size
    --tokenizer --tool_parser --tp_size
""".split()  # noqa: SIM905
# Flags that are spelled otherwise as keys of the options file.
_KEYS = {
    **{flag: (key,) for flag, key in PARALLEL_FLAGS.items()},
    "cp_size": ("context_parallel_size",),
    "hf_revision": ("revision",),
    "extra_llm_api_options": ("config",),
    "kv_cache_dtype": ("kv_cache_config", "dtype"),
    "free_gpu_memory_fraction": ("kv_cache_config", "free_gpu_memory_fraction"),
    "kv_cache_free_gpu_memory_fraction": ("kv_cache_config", "free_gpu_memory_fraction"),
}


def flag_values(words: list[str]) -> dict[tuple[str, ...], str]:
    """The values of the flags that we know, by their keys in an options file."""
    values, rest = {}, iter(words)
    for word in rest:
        flag, equals, value = word.partition("=")
        if flag in _WITHOUT_VALUE + _WITH_VALUE:
            value = "true" if flag in _WITHOUT_VALUE else value if equals else next(rest, "")
            values[_KEYS.get(flag[2:], (flag[2:],))] = value
    return values


def split_checkpoint(words: tuple[str, ...]) -> tuple[str, list[str]]:
    """CKPT, which may follow flags as it may in `trtllm-serve`, and the other words in their order."""
    index = 0
    while index < len(words) and words[index].startswith("-"):
        flag, equals, _ = words[index].partition("=")
        if not equals and flag not in _WITHOUT_VALUE + _WITH_VALUE:
            raise click.UsageError(f"Put CKPT before {flag}, which this command doesn't know.")
        index += 2 if flag in _WITH_VALUE and not equals else 1
    if index >= len(words):
        raise click.UsageError("Missing argument 'CKPT'.")
    return words[index], [*words[:index], *words[index + 1 :]]


def flag_names(words: list[str]) -> list[str]:
    """The host's flags among `words`. Anything else is a usage error."""
    options = [click.Option([flag], is_flag=True) for flag in _WITHOUT_VALUE]
    options += [click.Option([flag]) for flag in _WITH_VALUE]
    ours = click.get_current_context().command.params  # so that a typo's suggestions include them
    parser = click.Command("serve", params=[*options, *(p for p in ours if isinstance(p, click.Option))])
    try:
        parser.make_context("serve", list(words))
    except click.UsageError as mistake:
        raise click.UsageError(mistake.format_message()) from None
    given = {word.partition("=")[0] for word in words}
    return [option.opts[0] for option in options if option.opts[0] in given]
