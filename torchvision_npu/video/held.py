"""A long clip's packets, in memory, where they foretell its frames."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import av

from ..engines import Declined
from . import memory, nal
from .clip import Clip
from .order import Order
from .plan import Listing, Plan, key_for

# Below these, most of a clip is used, or decoding it all costs little.
_FEWEST_FRAMES, _FEWEST_BYTES = 32, 32 << 20
_LEAST_COMPRESSION = 4
# What a decoder takes from the container where the stream itself does not say.
_PARAMETERS = "extradata width height pix_fmt colorspace color_range color_primaries color_trc".split()  # noqa: SIM905
_MAY_CHANGE = "the stream's format may change on the way"
_OUT_OF_ORDER = "the packets do not foretell the frames"


def has_codec_to_hold(clip: Clip) -> bool:
    """In the others, any frame may have a size of its own, or share its packet with another frame."""
    return clip.video is not None and clip.context is not None and clip.codec in nal.CODECS


class Held:
    """Takes the plan for a whole range, or declines."""

    def __init__(self, clip: Clip, plan: Plan) -> None:
        if not (has_codec_to_hold(clip) and clip.context.format):
            raise Declined("only H.264 and H.265 are deferred")
        self.name, self.context, self.is_unframed = clip.name, clip.context, clip.is_unframed
        self.shape = plan.length, self.context.height, self.context.width, 3
        self.size = plan.length * self.context.height * self.context.width * 3
        steps = plan.steps
        packet_bytes = sum(step.entry.size for step in steps)
        if plan.length < _FEWEST_FRAMES or self.size < max(_FEWEST_BYTES, _LEAST_COMPRESSION * packet_bytes):
            raise Declined("the clip is too short or too little compressed to gain from waiting")
        if len(plan.runs) > 1:
            raise Declined(_OUT_OF_ORDER)
        memory.require_room(self.name, f"its {packet_bytes / 2**20:,.0f} MiB of packets", packet_bytes)

        self.entries = [step.entry for step in steps]
        self.listing = Listing(0, self.entries, plan.sequence_sets)
        self.times = sorted(step.entry.time for step in steps if step.slots)  # of the clip's frames
        self.positions = {entry.time: position for position, entry in enumerate(self.entries)}
        self._keys = [position for position, entry in enumerate(self.entries) if entry.is_key]
        self._was_decoded = bytearray(len(steps))
        self.repeats = 0  # how many packets have been decoded again
        try:
            self._packets = [packet for run in plan.packets(clip) for _, packet in run]
            self._require_foretold()
        except (av.FFmpegError, nal.Malformed):
            raise Declined(_OUT_OF_ORDER) from None

    def _require_foretold(self) -> None:
        """One format, a whole frame in each packet, in its time's order, and alike from any key frame."""
        splitter = nal.Splitter(self.context.name, self.context.extradata)
        initial, sequence_sets = set(splitter.initial_sets), self.listing.sequence_sets
        if len(sequence_sets) != 1 or sequence_sets[0] not in initial:
            raise Declined(_MAY_CHANGE)
        order, has_new_sets = Order(self.context.name, splitter.initial_sets), False
        for entry, packet in zip(self.entries, self._packets):
            picture = splitter.picture(bytes(packet))
            order.add(picture)
            has_new_sets |= not initial.issuperset(picture.parameter_sets)
            has_new_header = hasattr(packet, "has_sidedata") and packet.has_sidedata("new_extradata")
            if has_new_header or (entry.is_key and has_new_sets and not picture.parameter_sets):
                raise Declined(_MAY_CHANGE)
        times = sorted(self.positions)
        if [times[rank] for rank in order.ranks()] != [entry.time for entry in self.entries]:
            raise Declined(_OUT_OF_ORDER)

    def decoder(self) -> Any:
        """A new one each time, so that none keeps threads across a fork."""
        decoder = av.CodecContext.create(self.context.name, "r")
        for name in _PARAMETERS:
            setattr(decoder, name, getattr(self.context, name))
        # Or H.264's drops frames while it finds out how far they are reordered, which probing a file does.
        decoder.options = {"strict": "strict"}
        return decoder

    def packets(self, origin: int) -> Iterator[Any]:
        return iter(self._packets)

    def packet(self, position: int) -> Any:
        """Counts it as decoded."""
        self.repeats += self._was_decoded[position]
        self._was_decoded[position] = True
        return self._packets[position]

    def key_for(self, time: int) -> int:
        return key_for(self.entries, self._keys, self.positions[time])

    def noted(self, frame: Any) -> Any:
        return frame
