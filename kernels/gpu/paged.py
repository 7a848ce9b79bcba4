"""Finding, reading and writing cache rows. `rows.RowFormat` gives the layouts."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from dsv4.kernels import rows
from dsv4.kernels.gpu.numbers import cast, from_e2m1, from_e4m3, store, times, to_e2m1, to_e4m3
from dsv4.kernels.operands import Paged

PAGE_ROWS = tl.constexpr(rows.PAGE_ROWS)
FP8_CHANNELS = tl.constexpr(448)


def paged_args(paged: Paged) -> tuple[Tensor, Tensor, int, int, int]:
    """A kernel's `data, table, table_width, base, BLOCK_ROWS`."""
    return paged.store.data, paged.table, paged.table.stride(0), paged.base, paged.block_rows


def format_args(paged: Paged) -> dict[str, Any]:
    form = paged.store.format
    return {"FORMAT": form.name, "DIM": form.dim, "RECORD": form.value_bytes, "PAGE": form.page_bytes}


@triton.jit
def locate(
    table: tl.tensor, table_width: tl.tensor, base: tl.tensor, BLOCK_ROWS: tl.constexpr,
    slot: tl.tensor, row: tl.tensor, held: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The int64 locations of sequences' rows. The table is read only where they are `held`."""
    row = row.to(tl.uint32)  # spares the division its sign's correction
    block = tl.load(table + slot.to(tl.int64) * table_width + row // BLOCK_ROWS, held, other=0)
    return base + block.to(tl.int64) * BLOCK_ROWS + row % BLOCK_ROWS


@triton.jit
def _records(
    data: tl.tensor, locations: tl.tensor, RECORD: tl.constexpr, PAGE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As [R, 1]: each row's value record, its page's first scale record, and its place in the page."""
    page = data + (locations.to(tl.uint64) // PAGE_ROWS * PAGE)[:, None]
    place = (locations.to(tl.int32) & (PAGE_ROWS - 1))[:, None]
    return page + place * RECORD, page + PAGE_ROWS * RECORD, place


@triton.jit
def read_rows(
    data: tl.tensor, locations: tl.tensor, held: tl.tensor, dtype: tl.constexpr,
    FORMAT: tl.constexpr, DIM: tl.constexpr, RECORD: tl.constexpr, PAGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Rows [R, DIM]. Those not `held` are zero and are not touched. Every quantised value is a bfloat16."""
    values, scales, place = _records(data, locations, RECORD, PAGE)
    words, channel, mask = values.to(tl.pointer_type(tl.int32)), tl.arange(0, DIM)[None, :], held[:, None]
    if FORMAT == "kv_fp8":
        # The exponents as one number, which Triton prefetches; single bytes it would not.
        record = tl.load(scales.to(tl.pointer_type(tl.int64)) + place, mask, other=0)
        exponents = record >> (8 * tl.arange(0, 8))[None, :] & 0xFF
        # The last group decodes rotated channels' bytes, and is replaced.
        plain = from_e4m3(tl.load(words + tl.arange(0, DIM // 4)[None, :], mask, other=0))
        plain = times(tl.reshape(plain, (locations.shape[0], 8, 64)), exponents[:, :, None])
        halves = (values + FP8_CHANNELS).to(tl.pointer_type(tl.bfloat16))
        rotated = tl.load(halves + tl.arange(0, 64)[None, :], mask, other=0.0)
        x = tl.where(tl.arange(0, 8)[None, :, None] < 7, plain, rotated[:, None, :])
        x = tl.reshape(x, (locations.shape[0], DIM))
    elif FORMAT == "index_fp8":
        scale = tl.load(scales.to(tl.pointer_type(tl.int32)) + place, mask, other=0)
        x = times(from_e4m3(tl.load(words + tl.arange(0, DIM // 4)[None, :], mask, other=0)), scale >> 23)
    elif FORMAT == "index_fp4":
        exponents = tl.load(scales + place * (DIM // 32) + tl.arange(0, DIM // 32)[None, :], mask, other=0)
        x = from_e2m1(tl.load(words + tl.arange(0, DIM // 8)[None, :], mask, other=0), exponents)
    elif FORMAT == "bf16":
        x = tl.load(values.to(tl.pointer_type(tl.bfloat16)) + channel, mask, other=0.0)
    else:
        x = tl.load(values.to(tl.pointer_type(tl.float32)) + channel, mask, other=0.0)
    return cast(x, dtype)


@triton.jit
def write_rows(
    data: tl.tensor, locations: tl.tensor, held: tl.tensor, x: tl.tensor,
    FORMAT: tl.constexpr, DIM: tl.constexpr, RECORD: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    """Quantise float32 x [R, DIM] into those of `locations` that are `held`."""
    values, scales, place = _records(data, locations, RECORD, PAGE)
    channel, mask = tl.arange(0, DIM)[None, :], held[:, None]
    if FORMAT == "kv_fp8":
        codes, exponents = to_e4m3(x, 64)
        group = tl.arange(0, 8)[None, :]
        tl.store(values + channel, codes.to(tl.uint8), mask & (channel < FP8_CHANNELS))
        halves = (values + FP8_CHANNELS).to(tl.pointer_type(tl.bfloat16)) + (channel - FP8_CHANNELS)
        store(halves, x, mask & (channel >= FP8_CHANNELS))
        tl.store(scales + place * 8 + group, tl.where(group < 7, exponents, 0).to(tl.uint8), mask)
    elif FORMAT == "index_fp8":
        codes, exponents = to_e4m3(x, DIM)
        tl.store(values + channel, codes.to(tl.uint8), mask)
        tl.store(scales.to(tl.pointer_type(tl.int32)) + place, exponents << 23, mask)
    elif FORMAT == "index_fp4":
        words, exponents = to_e2m1(x)
        tl.store(values.to(tl.pointer_type(tl.int32)) + tl.arange(0, DIM // 8)[None, :], words, mask)
        tl.store(scales + place * (DIM // 32) + tl.arange(0, DIM // 32)[None, :], exponents.to(tl.uint8), mask)
    elif FORMAT == "bf16":
        store(values.to(tl.pointer_type(tl.bfloat16)) + channel, x, mask)
    else:
        store(values.to(tl.pointer_type(tl.float32)) + channel, x, mask)


@triton.jit
def copy_rows(
    data: tl.tensor, locations: tl.tensor, target: tl.tensor, places: tl.tensor, held: tl.tensor,
    RECORD: tl.constexpr, SCALES: tl.constexpr, PAGE: tl.constexpr, WORDS: tl.constexpr,
) -> None:  # fmt: skip
    """Copy the `held` rows to another store of their format, as they are."""
    values, scales, at = _records(data, locations, RECORD, PAGE)
    new_values, new_scales, new_at = _records(target, places, RECORD, PAGE)
    word = tl.arange(0, WORDS)[None, :]
    mask = held[:, None] & (word < RECORD // 4)
    words = tl.load(values.to(tl.pointer_type(tl.int32)) + word, mask)
    tl.store(new_values.to(tl.pointer_type(tl.int32)) + word, words, mask)
    if SCALES:
        byte = tl.arange(0, SCALES)[None, :]
        tl.store(
            new_scales + new_at * SCALES + byte, tl.load(scales + at * SCALES + byte, held[:, None]), held[:, None]
        )
