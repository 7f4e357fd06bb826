"""The GGUF files that `serve` keeps."""

import hashlib
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.fixtures import edited
from trtllm_qwen35 import Qwen35Error, open_checkpoint
from trtllm_qwen35.checkpoint import read_checkpoint
from trtllm_qwen35.checkpoint.files import EXAMPLE_MODEL
from trtllm_qwen35.engines.llama_cpp import convert, gguf_cache
from trtllm_qwen35.engines.llama_cpp.gguf_cache import cached_gguf

from .support import to_gguf


def cached(vision=False, folder=EXAMPLE_MODEL):
    return cached_gguf(open_checkpoint(folder), vision=vision)


@pytest.fixture
def conversions(monkeypatch):
    calls, real = [], convert.convert_to_gguf
    monkeypatch.setattr(convert, "convert_to_gguf", lambda *a, **k: calls.append(a) or real(*a, **k))
    return calls


def released_entry(cache, vision):
    """Writes an entry as release 0.1.0 did: under these names, and with no seal."""

    def digest(value):
        return hashlib.sha256(repr(value).encode()).hexdigest()[:16]

    folder = EXAMPLE_MODEL.resolve()
    stats = [(file.name, file.stat()) for file in sorted(folder.iterdir())]
    stamp = tuple((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats)
    key = digest(("0.1.0", 1, stamp, open_checkpoint(folder).raw_config, vision))
    file = cache / "trtllm-qwen35" / "gguf" / f"{folder.name}-{digest(folder)}" / key / "model.gguf"
    to_gguf(folder, file, text_only=not vision)
    return file


def test_servers_that_start_together_share_one_conversion(conversions):
    start = threading.Barrier(3)

    def server(_):
        checkpoint = open_checkpoint(EXAMPLE_MODEL)
        start.wait()
        return cached_gguf(checkpoint, vision=False)

    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(server, range(3)))) == 1
    assert len(conversions) == 1


def test_the_entries_of_an_unchanged_checkpoint_do_not_evict_each_other(conversions):
    overridden = read_checkpoint(EXAMPLE_MODEL, {"rms_norm_eps": 0.001})
    for _ in range(2):
        assert len({cached_gguf(overridden, vision=False), cached(), cached(vision=True)}) == 3
    assert len(conversions) == 3


def test_a_changed_checkpoint_evicts_all_its_entries(tmp_path):
    folder = edited(EXAMPLE_MODEL, tmp_path / "model")
    cached(False, folder), cached(True, folder)
    os.utime(folder / "config.json", (1, 1))
    assert [cached(False, folder)] == list((tmp_path / "cache").rglob("*.gguf"))


DAMAGE = {
    "half zeroed": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
    "cut short": lambda data: data[:-100],
    "one bit": lambda data: data[:-999] + bytes([data[-999] ^ 1]) + data[-998:],
    "header": lambda data: bytes(4) + data[4:],
}


@pytest.mark.parametrize("name", ["model.gguf", "mmproj-model.gguf"])
@pytest.mark.parametrize("damage", [*DAMAGE, "missing"])
def test_a_damaged_file_is_made_again(name, damage):
    file = cached(vision=True).with_name(name)
    whole, stat = file.read_bytes(), file.stat()
    if damage == "missing":
        file.unlink()
    else:
        file.write_bytes(DAMAGE[damage](whole))
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert cached(vision=True).with_name(name).read_bytes() == whole


def test_data_that_the_disk_lost_is_found_though_the_files_times_are_the_same(monkeypatch):
    file = cached()
    whole, stat, real = file.read_bytes(), file.stat(), os.fstat
    file.write_bytes(DAMAGE["half zeroed"](whole))
    monkeypatch.setattr(os, "fstat", lambda fd: stat if real(fd).st_ino == stat.st_ino else real(fd))
    assert cached().read_bytes() == whole


def test_a_start_reads_only_samples_of_a_sealed_file(monkeypatch):
    file, counts, real = cached(), [], os.pread
    monkeypatch.setattr(gguf_cache, "_SAMPLE_BYTES", 100)
    cached()
    monkeypatch.setattr(convert, "_contents", lambda *_: pytest.fail("the checkpoint was converted"))
    monkeypatch.setattr(os, "pread", lambda fd, count, at: counts.append(count) or real(fd, count, at))
    assert cached() == file and sum(counts) < file.stat().st_size / 50


def test_the_entries_of_release_0_1_0_are_used(tmp_path, conversions):
    with_vision = released_entry(tmp_path / "cache", vision=True)
    cached()
    assert cached(vision=True) == with_vision and len(conversions) == 1
    shutil.rmtree(tmp_path / "cache")
    assert released_entry(tmp_path / "cache", vision=False) == cached() and len(conversions) == 1


def test_a_damaged_entry_of_release_0_1_0_is_made_again(tmp_path):
    file = released_entry(tmp_path / "cache", vision=False)
    whole = file.read_bytes()
    file.write_bytes(DAMAGE["one bit"](whole))
    assert cached().read_bytes() == whole


def test_a_full_or_unwritable_cache_gets_its_own_fix(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(Qwen35Error, match=r"(?s)disk-full.*XDG_CACHE_HOME"):
        cached()
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(Qwen35Error, match=r"(?s)output-unwritable.*XDG_CACHE_HOME"):
        cached()
