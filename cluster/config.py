"""The cluster's config: one flat set of keys, from a YAML file, from flags, or from a Serve config's `args`."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import TypeAdapter, ValidationError

from dsv4.model.config import SetupError
from dsv4.worker.settings import EngineSettings

KEYS_VARIABLE = "DSV4_API_KEY"


@dataclass(frozen=True, kw_only=True)
class Config(EngineSettings):
    model: str | None = None
    served_model_names: tuple[str, ...] = ()
    groups: int = 1
    dp_size: int = 1
    threads: int | None = None
    ingresses: int = 1
    routing: Literal["prefix", "round_robin", "least_loaded"] = "prefix"
    max_waiting: int = 1024
    speculative_tokens: int = 0
    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    access_log: bool = True
    keep_alive_seconds: float = 10
    thinking: bool = True
    reasoning_levels: Literal["auto", "april", "0731"] = "auto"
    ray_address: str | None = None
    drain_seconds: float = 30

    def __post_init__(self) -> None:
        super().__post_init__()
        least = dict.fromkeys(("groups", "dp_size", "ingresses", "threads"), 1)
        least |= dict.fromkeys(("max_waiting", "port", "drain_seconds"), 0)
        for name, bound in least.items():
            if (value := getattr(self, name)) is not None and not value >= bound:
                raise SetupError(f"{name} is {value}; it must be at least {bound}")
        for name in ("host", "model", "ray_address"):  # an empty host would mean every interface
            if getattr(self, name) == "":
                raise SetupError(f"{name} is empty; give a value, or leave it out")
        if not all(key and key.isascii() and key.isprintable() and " " not in key for key in self.api_keys):
            raise SetupError("each of api_keys must be printable ASCII without spaces, and not empty")
        if not 0.01 <= self.keep_alive_seconds <= 3600:
            raise SetupError(f"keep_alive_seconds is {self.keep_alive_seconds}; it must be from 0.01 to 3600")
        if self.port > 65535:
            raise SetupError(f"port is {self.port}; it must be at most 65535")
        if self.speculative_tokens:
            raise SetupError(f"speculative_tokens is {self.speculative_tokens}, but this release has no drafter; use 0")

    @property
    def workers(self) -> int:
        return self.groups * self.dp_size

    @property
    def names(self) -> list[str]:
        """The names that requests may give as their `model`."""
        return list(dict.fromkeys([self.model or "demo", *self.served_model_names]))

    def on_cluster_with(self, gpus: int) -> "Config":
        """Settle `device: auto`. The demo takes the CPU when it cannot have a GPU for each worker."""
        enough = gpus >= self.workers
        if self.device == "cpu" or (self.device == "auto" and not enough and (not gpus or self.model is None)):
            return replace(self, device="cpu")
        if not enough:
            raise SetupError(
                f"{self.groups} group(s) of {self.dp_size} need {self.workers} GPU(s), and there are {gpus}; "
                "lower groups or dp_size, or set `device: cpu`"
            )
        return replace(self, device="cuda")


def parse_config(values: Mapping[str, Any]) -> Config:
    kinds: dict[str, Any] = {each.name: each.type for each in fields(Config)}
    checked = {} if values.get("model") or {"groups", "dp_size"} & set(values) else {"groups": 2}  # the demo's two
    if "api_keys" not in values and KEYS_VARIABLE in os.environ:
        values = {**values, "api_keys": [key.strip() for key in os.environ[KEYS_VARIABLE].split(",")]}
    for key, value in values.items():
        if key not in kinds:
            near = difflib.get_close_matches(str(key), kinds, 1)
            raise SetupError(f"unknown config key {key!r}" + (f"; did you mean {near[0]!r}?" if near else ""))
        if key in ("served_model_names", "api_keys"):
            value = [value] if isinstance(value, str) else value or []
        try:
            checked[key] = TypeAdapter(kinds[key]).validate_python(value, strict=isinstance(value, bool))
        except ValidationError as error:
            shown = "wrong" if key == "api_keys" else repr(value)
            raise SetupError(f"{key} is {shown}: {error.errors()[0]['msg'].removeprefix('Input ')}") from None
    return Config(**checked)  # type: ignore[arg-type]


def read_config_file(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()  # as bytes, so that PyYAML reads any byte order mark
        values, document = yaml.safe_load(content), yaml.compose(content, yaml.SafeLoader)
    except (OSError, yaml.YAMLError) as error:
        raise SetupError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if values is None or document is None:
        return {}
    if not isinstance(values, dict):
        raise SetupError(f"{path} must hold `key: value` lines")
    keys = [key.value for key, _ in document.value]
    if twice := next((key for key in keys if keys.count(key) > 1), None):
        raise SetupError(f"{path} sets {twice} twice")
    return values
