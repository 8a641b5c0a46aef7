"""The inner loops of a look-up, compiled by Numba.

A *suffix* is a row of `MAX_SUFFIX` tokens, the newest last. It begins after any negative one. An
*occurrence* is a position in the database whose text ends as the suffix does, for some *length*.

In a shard's `order`, the longest occurrences lie on both sides of where the suffix itself would
stand. So a binary search finds that place, and two *cursors* walk away from it. Cursors of several
shards take turns as if their orders were merged, so results do not depend on the sharding.
"""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from retro.retrieval.index.kernels import (
    SCRAMBLER,
    ExcludedRanges,
    compiled,
    excludes,
    prefetch,
    stretch,
)
from retro.retrieval.suffixes.sorting import MAX_SUFFIX
from retro.store.arrays import Array

OCCURRENCES = 64  # the longest ones, which a look-up counts
BLOCK_SIZE = 256  # entries of `order` that one lowest and one highest position describe
# Numba is slow to take a list of arrays, so a shard is a row of numbers. The first four are the
# addresses of arrays, and the last is where its text begins among those of all the shards.
_TEXT, _ORDER, _BLOCKS, _VERDICTS, _SIZE, _FIRST = range(6)
# What a filter leaves of a block. That is found out when a look-up first has to know.
_UNKNOWN, _SOME_LEFT, _NONE_LEFT = range(3)
# The columns of an occurrence, and those of the group of all that one token followed. But for the
# last, a group is a row of `matches`.
_NEXT_TOKEN, _MATCH_LENGTH, _SHARD, _PLACE = range(4)
_TOKEN, _LONGEST, _COUNT, _TOTAL, _AS_LONG, _LONGER, _PAIRS, _BEST_PLACE = range(8)
_PAIR_BITS = 11  # of a slot in the hash table of a suffix's pairs
# A cursor is a row too. Cursor 2s walks up the order of shard s, and cursor 2s + 1 down.
_ENTRY, _POSITION, _LENGTH = range(3)
_PREFETCHED = 8  # entries ahead of a cursor

_compiled = compiled(_nrt=False)  # for those that allocate nothing
_inlined = compiled(_nrt=False, forceinline=True)


@intrinsic
def _text_at(_: Any, address: Any, like: Any) -> Any:
    """Return a pointer to tokens of the same type as the array `like`."""
    return numba.types.CPointer(like.dtype)(address, like), _cast_address


@intrinsic
def _uint32_at(_: Any, address: Any) -> Any:
    """Return a pointer to a shard's `order`, `blocks` or verdicts."""
    return numba.types.CPointer(numba.uint32)(address), _cast_address


def _cast_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))


@_inlined
def _match_length(text: Array, position: int, suffix: Array, length: int) -> int:
    """Return how many tokens up to `position` equal the suffix's, given that `length` do."""
    while length < MAX_SUFFIX and text[position - length] == suffix[MAX_SUFFIX - 1 - length]:
        length += 1
    return length


@_compiled
def _insertion_point(text: Array, order: Array, size: int, suffix: Array) -> int:
    """Return the first entry of `order` that does not sort before `suffix`."""
    low, high, low_length, high_length = 0, size, 0, 0
    while low < high:
        middle = (low + high) >> 1
        position = np.int64(order[middle])
        length = _match_length(text, position, suffix, min(low_length, high_length))
        if length < MAX_SUFFIX and text[position - length] < suffix[MAX_SUFFIX - 1 - length]:
            low, low_length = middle + 1, length
        else:
            high, high_length = middle, length
    return low


@_inlined
def _move(
    shards: Array,
    like: Array,
    cursors: Array,
    cursor: int,
    entry: int,
    suffix: Array,
    excluded: ExcludedRanges,
    query: int,
) -> None:
    """Move a cursor to `entry`, or on to the next that is not excluded, or give it no length."""
    shard, step = shards[cursor >> 1], 1 - 2 * (cursor & 1)
    text, order = _text_at(shard[_TEXT], like), _uint32_at(shard[_ORDER])
    verdicts, size = _uint32_at(shard[_VERDICTS]), shard[_SIZE]
    cursors[cursor, _LENGTH] = 0
    while 0 <= entry < size:
        position = np.int64(order[entry])
        if not excludes(excluded, query, shard[_FIRST] + position)[0]:
            prefetch(text, np.int64(order[min(max(entry + _PREFETCHED * step, 0), size - 1)]))
            cursors[cursor, _ENTRY], cursors[cursor, _POSITION] = entry, position
            cursors[cursor, _LENGTH] = _match_length(text, position, suffix, np.int64(0))
            return
        entry += step
        if (entry + (step < 0)) % BLOCK_SIZE:
            continue
        # It enters another block, in what may be a long stretch of excluded entries.
        if text[position] != suffix[MAX_SUFFIX - 1]:
            return
        while 0 <= entry < size:
            block = entry // BLOCK_SIZE
            if verdicts[block] != _NONE_LEFT and not _skips_block(shard, block, excluded, query):
                break
            entry += step * BLOCK_SIZE


@_compiled
def _skips_block(shard: Array, block: int, excluded: ExcludedRanges, query: int) -> bool:
    """Return whether a block is known to be excluded whole: by the filter, or as one document's."""
    order, bounds = _uint32_at(shard[_ORDER]), _uint32_at(shard[_BLOCKS])
    verdicts, first = _uint32_at(shard[_VERDICTS]), shard[_FIRST]
    if verdicts[block] == _UNKNOWN:
        verdict = _NONE_LEFT
        for entry in range(block * BLOCK_SIZE, min((block + 1) * BLOCK_SIZE, shard[_SIZE])):
            if not stretch(excluded.for_all, 0, len(excluded.for_all), first + order[entry])[0]:
                verdict = _SOME_LEFT
                break
        verdicts[block] = verdict
    is_excluded, end = excludes(excluded, query, first + bounds[2 * block])
    return bool(
        verdicts[block] == _NONE_LEFT or (is_excluded and first + bounds[2 * block + 1] < end)
    )


@_inlined
def _comes_before(shards: Array, like: Array, cursors: Array, later: int, earlier: int) -> bool:
    """Return whether the cursor `later` has a better occurrence than one with a lower number."""
    length, is_down = cursors[later, _LENGTH], later & 1 == 1
    if length != cursors[earlier, _LENGTH] or not length:
        return bool(length > cursors[earlier, _LENGTH])
    if later & 1 != earlier & 1:
        return not is_down
    ours = _text_at(shards[later >> 1, _TEXT], like)
    theirs = _text_at(shards[earlier >> 1, _TEXT], like)
    for depth in range(length, MAX_SUFFIX):
        token = ours[cursors[later, _POSITION] - depth]
        other = theirs[cursors[earlier, _POSITION] - depth]
        if token != other:
            return bool((token < other) != is_down)
        if token == like[0]:
            break
    return is_down


@_compiled
def _find_occurrences(
    shards: Array,
    like: Array,
    suffix: Array,
    excluded: ExcludedRanges,
    query: int,
    only_longest: bool,
    cursors: Array,
    found: Array,
) -> int:
    """Fill `found` [any, 4] with the longest occurrences, and return how many there are."""
    if suffix[MAX_SUFFIX - 1] < 0:
        return 0
    entry = 0
    for cursor in range(len(cursors)):
        if not cursor & 1:
            shard = cursor >> 1
            text, order = _text_at(shards[shard, _TEXT], like), _uint32_at(shards[shard, _ORDER])
            entry = _insertion_point(text, order, shards[shard, _SIZE], suffix)
        _move(shards, like, cursors, cursor, entry - (cursor & 1), suffix, excluded, query)
    for count in range(len(found)):
        best = 0
        for cursor in range(1, len(cursors)):
            if _comes_before(shards, like, cursors, cursor, best):
                best = cursor
        entry, position = cursors[best, _ENTRY], cursors[best, _POSITION]
        length = cursors[best, _LENGTH]
        if not length or (only_longest and count and length < found[0, _MATCH_LENGTH]):
            return count
        found[count, _NEXT_TOKEN] = _text_at(shards[best >> 1, _TEXT], like)[position + 1]
        found[count, _MATCH_LENGTH] = length
        found[count, _SHARD], found[count, _PLACE] = best >> 1, position
        _move(shards, like, cursors, best, entry + 1 - 2 * (best & 1), suffix, excluded, query)
    return len(found)


@_inlined
def _pair_slot(pairs: Array, first: int, second: int) -> tuple[int, np.uint64]:
    """Return a pair's key, and the slot of the hash table `pairs` that has it or else is free."""
    key = (np.int64(first) << 32 | np.int64(second)) + 1
    slot = np.uint64(key) * SCRAMBLER >> np.uint64(64 - _PAIR_BITS)
    while min(pairs[slot], pairs[slot] ^ key):  # neither free nor its own
        slot = (slot + np.uint64(1)) % np.uint64(1 << _PAIR_BITS)
    return int(key), slot


@_compiled
def _note_pairs(suffix: Array, pairs: Array) -> None:
    """Make `pairs` the hash table of the adjacent tokens in `suffix`."""
    for slot in range(len(pairs)):
        pairs[slot] = 0
    for end in range(MAX_SUFFIX - 1, 0, -1):
        if min(suffix[end - 1], suffix[end]) < 0:
            break
        key, slot = _pair_slot(pairs, suffix[end - 1], suffix[end])
        pairs[slot] = key


@_inlined
def _shared_pairs(shards: Array, like: Array, occurrence: Array, pairs: Array) -> int:
    """Count the `pairs` before an occurrence's match, in its last `MAX_SUFFIX` tokens."""
    text, count = _text_at(shards[occurrence[_SHARD], _TEXT], like), 0
    end, separator = occurrence[_PLACE] - occurrence[_MATCH_LENGTH], like[0]
    second = text[end]
    if second == separator:
        return 0
    for start in range(end - 1, occurrence[_PLACE] - MAX_SUFFIX, -1):
        first = text[start]
        if first == separator:
            break
        key, slot = _pair_slot(pairs, first, second)
        count, second = count + (pairs[slot] == key), first
    return count


@_compiled
def _group_by_token(
    shards: Array, like: Array, found: Array, pairs: Array, slots: Array, groups: Array
) -> int:
    """Fill `groups` [any, 8] with a row for each token that followed the occurrences `found`.

    Returns their number. `slots` is room for a hash table, which is a power of two.
    """
    for slot in range(len(slots)):
        slots[slot] = -1
    num_groups = first_group = longer = 0
    for number in range(len(found)):
        token, length = found[number, _NEXT_TOKEN], found[number, _MATCH_LENGTH]
        slot = token & (len(slots) - 1)
        while slots[slot] >= 0 and groups[slots[slot], _TOKEN] != token:
            slot = (slot + 1) & (len(slots) - 1)
        if slots[slot] < 0:
            groups[num_groups, _TOKEN], groups[num_groups, _LONGEST] = token, length
            groups[num_groups, _COUNT] = groups[num_groups, _TOTAL] = groups[num_groups, _PAIRS] = 0
            place = shards[found[number, _SHARD], _FIRST] + found[number, _PLACE]
            groups[num_groups, _BEST_PLACE], slots[slot] = place, num_groups
            num_groups += 1
        group = slots[slot]
        groups[group, _COUNT] += length == groups[group, _LONGEST]
        groups[group, _TOTAL] += 1
        shared = _shared_pairs(shards, like, found[number], pairs)
        groups[group, _PAIRS] = max(groups[group, _PAIRS], shared)
        is_last_of_length = number + 1 == len(found) or found[number + 1, _MATCH_LENGTH] < length
        if is_last_of_length:
            for group in range(first_group, num_groups):
                groups[group, _AS_LONG], groups[group, _LONGER] = number + 1, longer
            first_group, longer = num_groups, number + 1
    return num_groups


@compiled()
def look_up(
    shards: Array,
    like: Array,
    suffixes: Array,
    excluded: ExcludedRanges,
    matches: Array,
    positions: Array,
) -> None:
    """Fill the zeros `matches` and `positions` as `SuffixIndex.look_up` says.

    `like` holds the separator, in the texts' type.
    """
    cursors, slots = np.empty((2 * len(shards), 3), np.int64), np.empty(4 * OCCURRENCES, np.int8)
    found, groups = np.empty((OCCURRENCES, 4), np.int64), np.empty((OCCURRENCES, 8), np.int64)
    keys, pairs = np.empty(OCCURRENCES, np.int32), np.empty(1 << _PAIR_BITS, np.int64)
    for query in range(len(suffixes)):
        count = _find_occurrences(
            shards, like, suffixes[query], excluded, query, np.bool_(False), cursors, found
        )
        if not count:
            continue
        _note_pairs(suffixes[query], pairs)
        num_groups = _group_by_token(shards, like, found[:count], pairs, slots, groups)
        for group in range(num_groups):
            keys[group] = (groups[group, _LONGEST] << 16 | groups[group, _TOTAL] << 8) - group
        for group in range(num_groups):
            rank = np.int32(0)
            for other in range(num_groups):  # without a branch, which could not be predicted
                rank = np.int32(rank + np.int32(keys[other] > keys[group]))
            if rank < matches.shape[1]:
                for field in range(_BEST_PLACE):
                    matches[query, rank, field] = groups[group, field]
                positions[query, rank] = groups[group, _BEST_PLACE]


@compiled()
def count_longest(
    shards: Array,
    like: Array,
    suffixes: Array,
    excluded: ExcludedRanges,
    most: int,
    targets: Array,
    counts: Array,
) -> None:
    """Fill the zeros `counts` as `SuffixIndex.count_longest` says."""
    cursors, found = np.empty((2 * len(shards), 3), np.int64), np.empty((most, 4), np.int64)
    for query in range(len(suffixes)):
        count = _find_occurrences(
            shards, like, suffixes[query], excluded, query, np.bool_(True), cursors, found
        )
        for number in range(count):
            counts[query, 0], counts[query, 1] = found[0, _MATCH_LENGTH], count
            counts[query, 2] += found[number, _NEXT_TOKEN] == targets[query]
