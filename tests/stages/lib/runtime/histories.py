"""Random histories of what a scheduler does to slots, with each result checked against one whole pass."""

from dataclasses import replace

from hypothesis import strategies as st

ACTIONS = ["extend"] * 4 + ["snapshot"] * 2 + ["restore"] * 2 + ["rewind", "release", "drop"]


def play(data, sequences, draw_span, check, steps=14):
    """Play one history. `check(pieces, logits)` gets a slot's spans so far, and the logits of their end."""
    sequences.release_all()
    held, snapshots = [()] * sequences.slots, []
    slots = st.integers(0, sequences.slots - 1)

    def extend(chosen):
        spans = {
            slot: draw_span(held[slot], sequences.max_length - sequences.length(slot)) for slot in chosen
        }
        for slot, span in spans.items():
            spans[slot] = replace(span, tentative=data.draw(st.integers(0, min(len(span), 3)), "tentative"))
        wanted = data.draw(st.sampled_from(["last", "all"]), "logits")
        logits = sequences.extend(spans, wanted)
        assert logits.keys() == spans.keys()
        for slot, span in spans.items():
            held[slot] += (span,)
            assert len(logits[slot]) == (len(span) if wanted == "all" else 1)
            check(held[slot], logits[slot])

    def with_room():
        return [slot for slot in range(sequences.slots) if sequences.length(slot) < sequences.max_length]

    extend(with_room())
    for _ in range(steps):
        action, slot = data.draw(st.sampled_from(ACTIONS), "action"), data.draw(slots, "slot")
        if action == "extend":
            extend(sorted({slot, *data.draw(st.sets(slots), "others")} & {*with_room()}))
        elif action == "snapshot":
            snapshots.append((sequences.snapshot(slot), held[slot]))
        elif action == "restore" and snapshots:
            snapshot, held[slot] = snapshots[data.draw(st.integers(0, len(snapshots) - 1), "snapshot")]
            sequences.restore(slot, snapshot)
        elif action in ("rewind", "drop"):
            cursor = sequences.allocator.cursors[slot]
            length = data.draw(
                st.integers(max(cursor.length - 3, 0) * (action == "drop"), cursor.length), "length"
            )
            if sequences.allocator.can_rewind(cursor, length):
                sequences.rewind(slot, length)
                held[slot] = first_tokens(held[slot], length)
        elif action == "release":
            sequences.release(slot)
            held[slot] = ()
        assert sequences.length(slot) == sum(map(len, held[slot]))
    # Whatever has happened since, every slot and every snapshot must still continue rightly.
    extend(with_room())
    for snapshot, pieces in snapshots:
        slot = data.draw(slots, "slot")
        sequences.restore(slot, snapshot)
        held[slot] = pieces
        extend({slot} & {*with_room()})


def first_tokens(pieces, length):
    kept = []
    for piece in pieces:
        if length > 0:
            kept.append(piece[:length])
        length -= len(piece)
    return tuple(kept)
