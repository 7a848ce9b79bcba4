"""Turns a request's outputs into OpenAI's completion objects, whole or as a stream of chunks."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from dsv4.cluster.errors import ApiError
from dsv4.cluster.fleet import Job
from dsv4.cluster.schema import CompletionBody
from dsv4.cluster.text import TextStream, Vocabulary
from dsv4.worker.messages import Logprob, Output, Reuse

Json = dict[str, Any]
LOWEST_LOGPROB = -9999.0
encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def _finite(logprob: float) -> float:
    return logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB  # JSON has no -inf or NaN


class Completion:
    """Outputs add to one open choice. A stream gives it out after each; a whole reply, once at the end."""

    def __init__(
        self, body: CompletionBody, prompt: Sequence[int], model: str, vocabulary: Vocabulary, job: Job
    ) -> None:
        self._body, self._prompt, self._vocabulary, self._job = body, prompt, vocabulary, job
        envelope = {"id": job.id, "object": "text_completion", "created": int(time.time()), "model": model}
        self._head = encode(envelope | {"choices": []}).removesuffix("]}")
        """Every chunk's JSON, up to its choice."""
        self._text = TextStream(body.stop)
        self._prompt_logprobs: list[Logprob] = []
        self._offset = self._generated = 0
        self._reuse = Reuse()
        self._finish: str | None = None
        self._open_choice()

    async def whole(self) -> str:
        while not self._finish:
            await self._take(await self._job.next())
        return await asyncio.to_thread(self._chunk) if self._body.echo else self._chunk()

    async def stream(self, write: Callable[[str], Awaitable[None]]) -> None:
        """Write the server-sent events."""
        try:
            while not self._finish:
                echoes = self._body.echo and not self._generated
                if await self._take(await self._job.next()):
                    await write(f"data: {await asyncio.to_thread(self._chunk) if echoes else self._chunk()}\n\n")
            if self._body.stream_options.include_usage:
                await write(f'data: {self._head}],"usage":{encode(self._usage())}}}\n\n')
        except ApiError as error:  # the status line has gone already
            await write(f"data: {encode(error.body)}\n\n")
        await write("data: [DONE]\n\n")

    async def _take(self, output: Output) -> bool:
        """Returns whether the open choice has anything new."""
        self._prompt_logprobs += output.prompt_logprobs
        if not (output.tokens or output.finish):
            return False
        if self._body.echo and not self._generated:
            await asyncio.to_thread(self._echo)  # a long prompt would hold up the other streams
        self._add(output)
        if self._finish:
            self._job.close()  # after a stop string, the worker is still generating
        return True

    def _add(self, output: Output) -> None:
        if output.reuse:
            self._reuse = Reuse(*output.reuse)
        for index, token in enumerate(output.tokens):
            self._generated += 1
            self._token_ids.append(token)
            if output.logprobs:
                self._note_logprob(token, output.logprobs[index], self._offset + self._text.length)
            if not (self._body.skip_special_tokens and token in self._vocabulary.special):
                self._pieces.append(self._text.push(self._vocabulary.bytes_of(token)))
            if self._text.stopped:
                break
        if output.finish and not self._text.stopped:
            self._pieces.append(self._text.push(b"", last=True))
        self._finish = "stop" if self._text.stopped else output.finish

    def _echo(self) -> None:
        text, pieces = TextStream(), []
        for index, token in enumerate(self._prompt):
            if self._body.logprobs is not None:
                self._note_logprob(token, self._prompt_logprobs[index - 1] if index else None, text.length)
            pieces.append(text.push(self._vocabulary.bytes_of(token), last=index + 1 == len(self._prompt)))
        self._pieces.append(self._body.prompt if isinstance(self._body.prompt, str) else "".join(pieces))
        self._offset = len(self._pieces[0])
        self._prompt_logprobs.clear()

    def _note_logprob(self, token: int, logprob: Logprob | None, offset: int) -> None:
        spell, value, top = self._vocabulary.spell, None, None
        if logprob:
            value, top_tokens, top_values = _finite(logprob[0]), logprob[1], logprob[2]
            top = dict(zip(map(spell, top_tokens), map(_finite, top_values), strict=True)) | {spell(token): value}
        self._logprobs.append((spell(token), value, top, offset))

    def _open_choice(self) -> None:
        self._pieces: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: list[tuple[str, float | None, dict[str, float] | None, int]] = []

    def _chunk(self) -> str:
        """Close the open choice. The last one carries the usage."""
        text = "".join(self._pieces)
        if not self._finish and self._body.logprobs is None and not self._body.return_token_ids:  # nearly all
            self._open_choice()
            return (
                f'{self._head}{{"index":0,"text":{encode(text)},"logprobs":null,"finish_reason":null}}],"usage":null}}'
            )
        choice: Json = {"index": 0, "text": text, "logprobs": None, "finish_reason": self._finish}
        if self._body.logprobs is not None:
            names = "tokens", "token_logprobs", "top_logprobs", "text_offset"
            choice["logprobs"] = {name: [entry[at] for entry in self._logprobs] for at, name in enumerate(names)}
        if self._body.return_token_ids:
            choice["token_ids"] = self._token_ids
            if self._generated == len(self._token_ids):  # the first chunk
                choice["prompt_token_ids"] = self._prompt
        self._open_choice()
        separate = self._body.stream and self._body.stream_options.include_usage
        usage = self._usage() if self._finish and not separate else None
        return f'{self._head}{encode(choice)}],"usage":{encode(usage)}}}'

    def _usage(self) -> Json:
        return {
            "prompt_tokens": len(self._prompt),
            "completion_tokens": self._generated,
            "total_tokens": len(self._prompt) + self._generated,
            "prompt_tokens_details": self._reuse.details(),
        }
