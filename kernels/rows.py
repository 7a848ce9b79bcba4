"""Cache row formats, and the paged byte tensors that hold rows."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

PAGE_ROWS = 64


@dataclass(frozen=True)
class RowFormat:
    """A page is 64 value records, then 64 scale records, padded to a whole value record.

    | name      | value record                               | scale record                       |
    | float32   | `dim` float32                              |                                    |
    | bf16      | `dim` bfloat16                             |                                    |
    | kv_fp8    | 448 E4M3, then 64 bfloat16 (FlashMLA's)    | 7 E8M0, one per 64 channels, and 0 |
    | index_fp8 | `dim` E4M3                                 | one float32, a power of two        |
    | index_fp4 | `dim` E2M1, even channel in the low nibble | one E8M0 per 32 channels           |
    """

    name: str
    dim: int
    value_bytes: int
    scale_bytes: int = 0

    @classmethod
    def named(cls, name: str, dim: int) -> RowFormat:
        sizes = {
            "float32": (4 * dim, 0),
            "bf16": (2 * dim, 0),
            "kv_fp8": (576, 8),
            "index_fp8": (dim, 4),
            "index_fp4": (dim // 2, dim // 32),
        }
        return cls(name, dim, *sizes[name])

    @property
    def row_bytes(self) -> int:
        return self.value_bytes + self.scale_bytes

    @property
    def page_bytes(self) -> int:
        scale_records = -(-PAGE_ROWS * self.scale_bytes // self.value_bytes)
        return (PAGE_ROWS + scale_records) * self.value_bytes


@dataclass(frozen=True)
class RowStore:
    """Rows by location: location n is record n % 64 of page n // 64."""

    data: Tensor  # uint8 [pages, page_bytes]
    format: RowFormat

    @classmethod
    def allocate(cls, rows: int, row_format: RowFormat, device: torch.device) -> RowStore:
        pages = -(-rows // PAGE_ROWS)
        return cls(torch.empty(pages, row_format.page_bytes, dtype=torch.uint8, device=device), row_format)
