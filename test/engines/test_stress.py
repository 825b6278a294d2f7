"""Damaged files, sanitizers, long runs and sudden ends."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import sysconfig
import textwrap
import time
import warnings
from pathlib import Path

import pytest
from support import DATA, DOG, ROOT, assert_same, encode, noise, pillow, python

import torchvision_npu
from torchvision_npu import native

FUZZ_ROUNDS = os.environ.get("FUZZ_ROUNDS", "4000")


def test_the_core_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    runtime = subprocess.run(
        ["gcc", "-print-file-name=libasan.so"], capture_output=True, text=True
    ).stdout.strip()
    if not os.path.isabs(runtime):
        pytest.skip("needs gcc's libasan")
    sources, core = (
        (ROOT / "torchvision_npu" / "engines" / "host" / "csrc").glob("*.c"),
        tmp_path / "_core.so",
    )
    sanitize = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    include = f"-I{sysconfig.get_path('include')}"
    optional = [name for name in ("deflate", "webp") if getattr(native.core, f"LIB{name.upper()}")]
    libraries = [flag for name in optional for flag in (f"-DHAVE_LIB{name.upper()}", f"-l{name}")]
    subprocess.run(
        [
            "gcc",
            "-O1",
            "-g",
            "-shared",
            "-fPIC",
            *sanitize,
            include,
            *sources,
            "-ljpeg",
            *libraries,
            "-o",
            core,
        ],
        check=True,
    )
    # Python's own allocator would hide an overrun of a small bytes object.
    environment = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    result = python(Path(__file__).with_name("fuzz.py"), core, FUZZ_ROUNDS, **environment)
    decoded, others, ran = map(int, result.stdout.split())
    assert decoded > int(FUZZ_ROUNDS) // 5 and ran > int(FUZZ_ROUNDS)
    assert others > int(FUZZ_ROUNDS) // 5 or not optional


def test_damaged_files_give_pillows_pixels_or_fail_in_the_loader_in_silence(npu, capfd):
    rng, files = random.Random(0), [encode(noise(40, 40), subsampling=kind, quality=60) for kind in range(3)]
    with torchvision_npu.profile() as profile, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(3000):
            data = bytearray(rng.choice(files))
            at = rng.randrange(len(data))
            data[at : at + rng.choice((1, 1, 1, 30))] = rng.choice((rng.randbytes(1), b"\xff"))
            try:
                expected = pillow(data)
            except Exception as error:
                with pytest.raises(type(error)):
                    torchvision_npu.open_image(data)
            else:
                if expected.width * expected.height < 1e5:
                    assert_same(
                        torchvision_npu.open_image(data).crop((0, 0, 1, 1)), expected.crop((0, 0, 1, 1))
                    )
                    assert_same(torchvision_npu.open_image(data), expected)
    assert profile.calls("decode", "host") > 500 and profile.calls("decode", "stock") > 100
    assert capfd.readouterr().err == ""


def test_a_header_that_claims_65000_squared_is_refused_within_2_gb():
    script = f"""
        import resource, PIL.Image, torchvision_npu
        data = bytearray(open({str(DOG)!r}, "rb").read())
        at = data.index(b"\\xff\\xc0") + 5
        data[at : at + 4] = (65000).to_bytes(2, "big") * 2
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        try:
            torchvision_npu.open_image(data)
        except PIL.Image.DecompressionBombError as error:
            print(error)
    """
    assert "4225000000 pixels" in python(script).stdout


TRAINING = f"""
    import signal, torch, torchvision, torchvision_npu
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    from torchvision_npu.cli.recipes import recipe
    torchvision.set_image_backend("npu")
    folder = torchvision.datasets.ImageFolder({str(DATA)!r}, recipe("train"))
    dataset = torch.utils.data.ConcatDataset([folder] * 9999)
    iterator = iter(torch.utils.data.DataLoader(dataset, 8, num_workers=2))
    next(iterator)
    print(*(worker.pid for worker in iterator._workers), flush=True)
    try:
        for batch in iterator:
            pass
    finally:  # torch's handler raises, which would cut short the traceback of a broken connection
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
"""


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    return False


@pytest.mark.parametrize("ending", ["interrupt", "killed worker"])
def test_a_sudden_end_leaves_no_process_or_shared_memory(ending):
    command = [
        sys.executable,
        "-c",
        textwrap.dedent(TRAINING),
    ]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
    ) as run:
        try:
            workers = [int(pid) for pid in run.stdout.readline().split()]
            assert len(workers) == 2
            time.sleep(0.2)
            os.killpg(run.pid, signal.SIGINT) if ending == "interrupt" else os.kill(
                workers[0], signal.SIGKILL
            )
            errors = run.communicate(timeout=60)[1].decode()
        finally:
            run.kill()
    # A dead worker shows as DataLoader's own error or as a broken connection, whichever comes first.
    assert run.returncode != 0 and ("KeyboardInterrupt" if ending == "interrupt" else "Error") in errors
    assert not any(map(is_running, workers))
    assert not [name for name in os.listdir("/dev/shm") for pid in (run.pid, *workers) if f"_{pid}_" in name]
