"""The body of POST /v1/completions. A parameter that would change the answer is honoured or refused."""

import secrets
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator

from dsv4.cluster.errors import ApiError
from dsv4.worker.messages import MAX_LOGPROBS, Request

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
ONLY = {"n": 1, "best_of": 1, "presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1, "suffix": ""}
"""Parameters that clients send by habit, each with the one value that is served."""
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_default(cls, body: Any) -> Any:
        return {key: value for key, value in body.items() if value is not None} if isinstance(body, dict) else body


class StreamOptions(_Strict):
    include_usage: bool = False


class CompletionBody(_Strict):
    model: str | None = None
    prompt: str | list[int]
    max_tokens: int = Field(16, ge=0)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**63)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    logit_bias: dict[Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: list[Stop] = Field([], max_length=MAX_STOPS)
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: str = Field("", max_length=1024)
    user: str = ""
    n: int = 1
    best_of: int = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    suffix: str = ""

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise ValueError("a list of several prompts is not supported; send one request for each")
            prompt = prompt[0]
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int})):
            raise ValueError("should be a string or a list of token IDs")
        return prompt

    @field_validator("stop", mode="before")
    @classmethod
    def _stop_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator(*ONLY)
    @classmethod
    def _only(cls, value: Any, info: ValidationInfo) -> Any:
        if value != (served := ONLY[info.field_name or ""]):
            raise ValueError(f"only {served!r} is supported")
        return value

    @classmethod
    def parse(cls, body: bytes) -> "CompletionBody":
        try:
            return cls.model_validate_json(body)
        except ValidationError as invalid:
            error = invalid.errors(include_input=False)[0]
        param = ".".join(map(str, error["loc"]))[:100] or None
        reason = "this parameter is not supported" if error["type"] == "extra_forbidden" else error["msg"]
        raise ApiError(400, f"{param or 'body'}: {reason.removeprefix('Value error, ')}", param)

    def request(self, request_id: str, prompt: list[int]) -> Request:
        return Request(
            id=request_id,
            prompt=prompt,
            max_tokens=self.max_tokens,
            temperature=self.temperature if self.top_p else 0,  # an empty nucleus leaves the best token
            top_p=self.top_p or 1,
            top_k=max(self.top_k, 0),
            seed=secrets.randbits(63) if self.seed is None else self.seed,
            logit_bias=list(self.logit_bias.items()),
            logprobs=self.logprobs,
            score_prompt=self.echo and self.logprobs is not None,
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt,
        )
