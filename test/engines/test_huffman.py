"""The decoder on streams that no encoder here writes: the longest codes, followed by the widest values."""

import io
import random
import struct

import pytest
from PIL import Image
from support import picture_from


def decoded(data, *region):
    return picture_from([("decode", data, 1, 1, False, *region)])


WIDEST_IN_THE_STANDARD = 10  # bits in an AC value
END_OF_BLOCK, SIXTEEN_ZEROS = 0, 0xF0


def segment(marker, contents):
    return struct.pack(">BBH", 0xFF, marker, len(contents) + 2) + contents


def random_table(rng, symbols):
    """Each symbol's code as a string of bits, and the table as a file holds it."""
    symbols = rng.sample(symbols, len(symbols))
    shortest, longest = rng.choice([(16, 16), (9, 16), (10, 12)])
    lengths = sorted(rng.randint(shortest, longest) for _ in symbols)
    lengths[:4] = rng.choice([lengths[:4], [2, 3, 4, 5]])
    codes, code = {}, 0
    for symbol, length, before in zip(symbols, lengths, [0, *lengths]):
        code <<= length - before
        codes[symbol] = f"{code:0{length}b}"
        code += 1
    return codes, bytes([*map(lengths.count, range(1, 17)), *symbols])


def random_block(rng, dc_codes, ac_codes, widest):
    yield dc_codes[0]
    place, share_of_widest = 0, rng.choice([0.05, 0.3, 0.9])
    while place < 63:
        if place < 46 and rng.random() < 0.03:
            yield ac_codes[SIXTEEN_ZEROS]
            place += 16
        zeros = min(rng.choice([0, 0, 0, 1, 2, 15]), 62 - place)
        bits = widest if rng.random() < share_of_widest else rng.randint(1, 3)
        yield ac_codes[zeros << 4 | bits] + f"{rng.getrandbits(bits):0{bits}b}"
        place += zeros + 1
        if place < 63 and rng.random() < 0.03:
            yield ac_codes[END_OF_BLOCK]
            return


def random_file(rng, widest):
    """A gray picture of 40x24 pixels."""
    dc_codes, dc_table = random_table(rng, list(range(12)))
    values = [zeros << 4 | bits for zeros in range(16) for bits in range(1, widest + 1)]
    ac_codes, ac_table = random_table(rng, [END_OF_BLOCK, SIXTEEN_ZEROS, *values])
    bits = "".join(part for _ in range(15) for part in random_block(rng, dc_codes, ac_codes, widest))
    bits += "1" * (-len(bits) % 8)
    return b"".join(
        [
            b"\xff\xd8",
            segment(0xDB, b"\0" + b"\1" * 64),
            segment(0xC0, struct.pack(">BHH4B", 8, 24, 40, 1, 1, 0x11, 0)),
            segment(0xC4, b"\0" + dc_table),
            segment(0xC4, b"\x10" + ac_table),
            segment(0xDA, bytes([1, 1, 0, 0, 63, 0])),
            int(bits, 2).to_bytes(len(bits) // 8, "big").replace(b"\xff", b"\xff\0"),
            b"\xff\xd9",
        ]
    )


def check(rng, data):
    left, top = rng.randrange(40), rng.randrange(24)
    expected = Image.open(io.BytesIO(data)).crop((left, top, 40, 24))
    assert decoded(data, left, top, *expected.size).rgb_bytes() == expected.tobytes()


def test_the_widest_values_of_the_standard_give_pillows_pixels():
    rng = random.Random(0)
    for _ in range(200):
        check(rng, random_file(rng, WIDEST_IN_THE_STANDARD))


@pytest.mark.parametrize("widest", [11, 15])
def test_wider_values_are_left_to_pillow(widest):
    rng = random.Random(0)
    for _ in range(50):
        assert decoded(random_file(rng, widest), 0, 0, 40, 24) is None
