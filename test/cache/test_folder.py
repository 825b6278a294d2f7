"""One bound for all, and whatever happens to the folder costs only speed."""

import errno
import fcntl
import os
import resource
import shutil
import signal
import stat
import struct
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torchvision
from cache.files import as_new_process, counts, entries, make, read, use
from support import pillow
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import torchvision_npu
from torchvision_npu.cache import folder, store
from torchvision_npu.cli import main
from torchvision_npu.loader import host_batch
from torchvision_npu.native import core

pytestmark = pytest.mark.filterwarnings("error:torchvision_npu. the cache")
both = pytest.mark.parametrize("kind", ["baseline", "png"])
CHARGE = 16384  # for 83 x 61 RGB pixels


def files(kind, count):
    return [make(kind, seed=number) for number in range(count)]


def ledger(cache):
    with folder.Folder(str(cache / folder.name())) as opened:
        return opened.read_ledger()


def in_child(job):
    pid = os.fork()
    if not pid:
        try:
            job()
            os._exit(0)
        finally:
            os._exit(1)
    return lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def one_warning(job):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = job()
    (warning,) = caught
    return result, str(warning.message)


def test_the_format_is_as_documented_and_private(cache):
    data = make("png")
    read(data)
    (path,) = entries(cache)
    stored = path.read_bytes()
    assert path.parent.name == f"torchvision_npu-{os.geteuid()}-v1" and path.name[32:] == f"-{len(stored)}"
    assert struct.unpack_from("<8sIIIIQ", stored) == (b"TVNPUPIX", 1, 83, 61, 3, len(data) - 16)
    assert stored[64 + 8 * 8 :] == pillow(data).tobytes()
    account = (path.parent / "ledger").read_bytes()
    assert struct.unpack_from("<8sI36xQQ", account) == (b"TVNPULDG", 1, 10**8, CHARGE)
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path, path.parent / "ledger")]
    assert modes == [0o700, 0o600, 0o600]


@both
def test_when_full_it_keeps_what_it_has_for_later_runs_too(cache, monkeypatch, kind):
    monkeypatch.setenv("TORCHVISION_NPU_CACHE_GB", str(3.5 * CHARGE / 1e9))
    data = files(kind, 6)
    assert read(*data) == (0, 6)
    monkeypatch.delenv("TORCHVISION_NPU_CACHE_GB")
    with torchvision_npu.profile() as profile:
        assert read(*data[3:]) == (0, 3) and read(*data[:3]) == (3, 0)
    assert store.FULL in str(profile) and use(cache) == 3 * CHARGE
    entries(cache)[0].unlink()
    os.utime(cache / folder.name(), ns=(1, 1))  # a coarse clock might not have moved yet
    assert read(data[5], data[5]) == (1, 1)
    monkeypatch.setenv("TORCHVISION_NPU_CACHE_GB", "1")
    read(*data)
    assert read(*data) == (6, 0)


def test_processes_and_threads_keep_one_bound(cache, monkeypatch):
    monkeypatch.setenv("TORCHVISION_NPU_CACHE_GB", str(25 * CHARGE / 1e9))
    data = files("baseline", 40)

    def job(order):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(read, order))

    children = [in_child(lambda order=order: job(order)) for order in (data, data, data[::-1], data[20:])]
    assert [wait() for wait in children] == [0] * 4
    assert use(cache) == ledger(cache).used == 25 * CHARGE and read(*data) == (25, 15)


@pytest.mark.parametrize("is_writing", [False, True], ids=["in the ledger", "in the entry"])
def test_a_killed_writer_loses_no_space(cache, monkeypatch, is_writing):
    monkeypatch.setenv("TORCHVISION_NPU_CACHE_GB", str(2 * CHARGE / 1e9))
    data, write = files("png", 3), os.pwrite

    def job():
        def die_once_it_exists(*arguments):
            return os.kill(os.getpid(), signal.SIGKILL) if entries(cache) else write(*arguments)

        if is_writing:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (CHARGE // 2, CHARGE // 2))
        else:
            os.pwrite = die_once_it_exists
        read(data[0])

    assert in_child(job)() == -(signal.SIGXFSZ if is_writing else signal.SIGKILL)
    assert read(*data) == (0, 3) and read(*data) == (2, 1) and use(cache) == ledger(cache).used


def _flipped(at):
    return lambda stored: stored[:at] + bytes([stored[at] ^ 1]) + stored[at:][1:]


BAND = 8 * 83 * 3
DAMAGE = {
    "empty": lambda stored: b"",
    "cut in the header": lambda stored: stored[:20],
    "cut in the rows": lambda stored: stored[:-1],
    "zeros": lambda stored: bytes(len(stored)),
    "bands swapped with their sums": lambda s: (
        s[:64]
        + s[72:80]
        + s[64:72]
        + s[80:128]
        + s[128 + BAND :][:BAND]
        + s[128:][:BAND]
        + s[128 + 2 * BAND :]
    ),
    **{f"byte {at}": _flipped(at) for at in (0, 5, 8, 11, 12, 24, 40, 70, 128, 5000, -1)},
}


@both
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_written_again(cache, kind, damage):
    data = make(kind)
    read(data)
    (path,) = entries(cache)
    sound = path.read_bytes()
    path.write_bytes(DAMAGE[damage](sound))
    assert read(data)[1] == 1 and path.read_bytes() == sound and ledger(cache).used == CHARGE


@pytest.mark.parametrize("damage", DAMAGE)
def test_clear_removes_damaged_files(cache, damage):
    read(make("png"))
    (path,) = entries(cache)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    (path.parent / "ledger").write_bytes(b"junk")
    assert main(["cache", "clear"]) == 0 and not list(cache.iterdir())


@both
def test_a_full_cache_takes_no_lock_and_still_repairs(cache, monkeypatch, kind):
    monkeypatch.setenv("TORCHVISION_NPU_CACHE_GB", str(2.5 * CHARGE / 1e9))
    data, locks, flock = files(kind, 8), [], fcntl.flock
    read(*data[:3])
    monkeypatch.setattr(fcntl, "flock", lambda *arguments: locks.append(arguments) or flock(*arguments))
    assert read(*data) == (2, 6) and not locks
    entries(cache)[0].write_bytes(b"")
    assert read(*data) == (1, 7) and read(*data) == (2, 6)
    assert read(*[make(kind, (9, 9))] * 2) == (1, 1)  # a smaller image still fits


@both
def test_a_crop_reads_only_its_bands(cache, kind):
    data = make(kind)
    read(data)
    (path,) = entries(cache)
    stored = bytearray(path.read_bytes())
    stored[128 + 2 * BAND - 1] ^= 1
    stored[128 + 4 * BAND] ^= 1
    path.write_bytes(stored)
    for box, misses in ((5, 16, 50, 32), 0), ((5, 16, 50, 33), 1):
        with torchvision_npu.profile() as profile:
            assert np.array_equal(torchvision_npu.open_image(data).crop(box), pillow(data).crop(box))
        assert counts(profile)[1] == misses


@both
def test_another_images_entry_is_not_believed(cache, kind):
    data = files(kind, 2)
    read(*data)
    first, second = entries(cache)
    stored = first.read_bytes(), second.read_bytes()
    first.write_bytes(stored[1]), second.write_bytes(stored[1][:64] + stored[0][64:])
    assert read(*data)[1] == 2


@pytest.mark.parametrize("what", ["text", "link", "pipe", "folder"])
def test_a_foreign_entry_is_ignored_and_left_alone(cache, tmp_path, what):
    data, target = make("baseline"), tmp_path / "target"
    read(data)
    (path,) = entries(cache)
    content = b"notes" if what == "text" else None
    path.unlink(), target.touch()
    if content:
        path.write_bytes(content)
    else:
        {"link": lambda: path.symlink_to(target), "pipe": lambda: os.mkfifo(path), "folder": path.mkdir}[
            what
        ]()
    assert read(data, data) == (0, 2) and not target.read_bytes()
    assert not content or path.read_bytes() == content
    assert main(["cache", "clear"]) == 0 and os.path.lexists(path)


@both
def test_a_deleted_folder_fills_again(cache, kind):
    data = make(kind)
    read(data)
    opened = torchvision_npu.open_image(data)
    shutil.rmtree(cache)
    assert np.array_equal(opened, pillow(data)) and read(data) == (1, 0)


def test_a_process_follows_a_new_ledger(cache):
    data = make("png")
    read(data)
    (cache / folder.name() / "ledger").write_bytes(b"junk")
    assert in_child(lambda: (as_new_process(), read(data)))() == 0
    assert read(data, data) == (1, 1) and use(cache) == ledger(cache).used == CHARGE


def _failing(number):
    def fail(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return fail


@both
def test_a_write_that_fails_half_way(cache, kind):
    data, limits = files(kind, 4), resource.getrlimit(resource.RLIMIT_FSIZE)
    read(data[0])
    resource.setrlimit(resource.RLIMIT_FSIZE, (CHARGE // 2, limits[1]))
    try:
        result, message = one_warning(lambda: read(*data))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result == (1, 3) and "too large" in message and use(cache) == ledger(cache).used == CHARGE


def test_a_read_only_folder_still_serves(cache, monkeypatch):
    data, stock_open = files("png", 3), os.open
    read(data[0])
    as_new_process()
    monkeypatch.setattr(  # permissions would not stop root
        os,
        "open",
        lambda path, flags, *rest, **options: (_failing(errno.EROFS) if flags & os.O_WRONLY else stock_open)(
            path, flags, *rest, **options
        ),
    )
    result, message = one_warning(lambda: read(*data, data[0]))
    assert result == (2, 2) and "Read-only" in message


@pytest.mark.parametrize("what", ["file", "link", "shared"])
def test_an_unusable_folder_warns_once_for_all_workers(cache, tmp_path, what):
    own = cache / folder.name()
    (tmp_path / "data/a").mkdir(parents=True)
    for number, data in enumerate(files("png", 4)):
        (tmp_path / f"data/a/{number}.png").write_bytes(data)
    if what == "file":
        cache.touch()
    elif what == "link":
        cache.mkdir(), own.symlink_to(tmp_path / "data")
    else:
        own.mkdir(parents=True), own.chmod(0o777)
    loader = DataLoader(ImageFolder(tmp_path / "data", T.ToTensor()), num_workers=2)
    batches, message = one_warning(lambda: [*loader, *loader])
    assert len(batches) == 8 and str(cache) in message and not list(tmp_path.rglob("ledger"))


def test_a_suspended_holder_of_the_lock_does_not_stop_the_run(cache, monkeypatch):
    data = files("png", 3)
    read(data[0])
    monkeypatch.setattr(folder, "_LONGEST_WAIT", 0.01)
    with folder.Folder(str(cache / folder.name())) as holder:
        fcntl.flock(holder.fd, fcntl.LOCK_EX)
        assert one_warning(lambda: read(*data))[0] == (1, 2)


def test_no_file_stays_open(cache):
    data = [*files("png", 3), *files("baseline", 3)]
    before = len(os.listdir("/proc/self/fd"))
    read(*data)
    held = [torchvision_npu.open_image(each) for each in data]
    assert len(os.listdir("/proc/self/fd")) <= before and len(held) == 6


@pytest.mark.parametrize("is_on", [True, False])
def test_no_file_is_left_to_the_garbage_collector(cache, tmp_path, monkeypatch, is_on):
    if not is_on:
        monkeypatch.delenv("TORCHVISION_NPU_CACHE")
    (path := tmp_path / "image.png").write_bytes(files("png", 1)[0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResourceWarning)
        for _ in range(2):
            assert torchvision_npu.open_image(path).tobytes() == pillow(path).tobytes()
    assert not [each for each in caught if str(path) in str(each.message)]


@pytest.mark.parametrize("value", ["lots", "-1", "nan", "inf"])
def test_a_bad_bound_is_refused_at_once(cache, monkeypatch, value):
    monkeypatch.setenv("TORCHVISION_NPU_CACHE_GB", value)
    with pytest.raises(ValueError, match="TORCHVISION_NPU_CACHE_GB"):
        torchvision.set_image_backend("npu")


def test_doctor_and_clear(cache, capsys, monkeypatch):
    def says(*command):
        assert main(command) == 0
        return capsys.readouterr().out

    assert (
        f"{cache}: empty" in says("doctor") and "Removed 0" in says("cache", "clear") and not cache.exists()
    )
    read(make("png", (1000, 1000)), make("webp"))
    assert f"{cache}: 2 images, 0.003 GB of 0.100 GB" in says("doctor")
    mine = [cache / "notes", cache / folder.name() / "notes", cache / folder.name() / f"{0:032}-4"]
    for path in mine:
        path.write_text("mine")
    assert "Removed 2 images" in says("cache", "clear")
    assert {path for path in cache.rglob("*") if path.is_file()} == set(mine)
    mine[1].unlink(), mine[2].unlink()
    says("cache", "clear")
    assert list(cache.iterdir()) == mine[:1]
    monkeypatch.delenv("TORCHVISION_NPU_CACHE")
    assert "off" in says("doctor") and main(["cache", "clear"]) == 2


@pytest.mark.parametrize("room", [100, 3])
def test_a_loader_without_workers_fills_on_a_spare_core_within_the_bound(cache, tmp_path, monkeypatch, room):
    monkeypatch.setenv("TORCHVISION_NPU_CACHE_GB", str(room * CHARGE / 1e9))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(host_batch, "threads", lambda: 1)
    data, threads, run = files("baseline", 7), set(), core.run
    monkeypatch.setattr(core, "run", lambda *given: threads.add(given[1:]) or run(*given))
    (tmp_path / "data/a").mkdir(parents=True)
    order = [data[0], data[1], *data[1:]]
    for number, each in enumerate(order):
        (tmp_path / f"data/a/{number}.jpg").write_bytes(each)
    kept = min(room, 7)
    with torchvision_npu.profile() as profile:
        ((batch, _),) = DataLoader(ImageFolder(tmp_path / "data", T.ToTensor()), 8)
    assert (2,) in threads and counts(profile) == (0, 8)
    assert np.array_equal(batch, np.stack([T.ToTensor()(pillow(each)) for each in order]))
    assert use(cache) == ledger(cache).used == kept * CHARGE and read(*data) == (kept, 7 - kept)


def test_a_file_system_without_locks_leaks_no_file(cache, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(store, "_PAUSE", 0)
    data, before = files("png", 5), len(os.listdir("/proc/self/fd"))
    assert one_warning(lambda: read(*data))[0] == (0, 5)
    assert len(os.listdir("/proc/self/fd")) <= before
