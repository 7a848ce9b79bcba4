"""What one request may ask for. docs/api.md lists these."""

BODY_BYTES = 32 << 20
BODY_SECONDS = 120
PENDING_BODY_BYTES = 512 << 20
"""Of all requests that an ingress is still reading or tokenizing."""
JSON_DEPTH = 64
JSON_CONTAINERS, JSON_VALUES = 200_000, 500_000
"""The parser holds up every stream. Token IDs are cheap, and may be `PROMPT_TOKENS` more."""
SCHEMA_BYTES = 256 << 10
GRAMMAR_BYTES = 4 << 20
TOOLS = 512
STOPS, STOP_LENGTH = 64, 1024
STOP_TOKEN_IDS = 1024
N = 128
CHOICES = 1024
"""Prompts times `n`."""
PROMPT_TOKENS = 4 << 20
"""Over all choices."""
LOGPROBS = 4 << 20
"""Tokens times (2 + alternatives), of those that a reply must hold at once."""
