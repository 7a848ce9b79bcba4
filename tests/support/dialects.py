"""One conversation through each chat API and its official SDK, streamed or not, with the answer in one form."""

import json
from typing import NamedTuple

DSML = "｜DSML｜"
PROTOCOLS = ["chat", "responses", "messages"]
SCHEMA = {"type": "object", "properties": {"code": {"type": "string"}}}


class Answer(NamedTuple):
    reasoning: str
    text: str
    calls: list  # (name, arguments)
    cut: bool = False


def block(*calls):
    def parameter(name, value):
        kind, text = ("true", value) if isinstance(value, str) else ("false", json.dumps(value))
        return f'<{DSML}parameter name="{name}" string="{kind}">{text}</{DSML}parameter>\n'

    invokes = (
        f'<{DSML}invoke name="{name}">\n{"".join(parameter(*each) for each in arguments.items())}</{DSML}invoke>\n'
        for name, arguments in calls
    )
    return f"<{DSML}tool_calls>\n{''.join(invokes)}</{DSML}tool_calls>"


class Talk:
    """`tools` is {name: schema}. `choice` is None, "required" or a name; `form` a JSON schema."""

    def __init__(self, server, protocol, stream=False, thinking=False, tools=None, max_tokens=2000, **extra):
        self.server, self.stream, self.thinking, self.tools = server, stream, thinking, tools or {}
        self.max_tokens, self.extra, self.history, self._send = max_tokens, extra, [], getattr(self, f"_{protocol}")
        self.protocol, self.call_ids = protocol, []

    def say(self, text="hi", choice=None, form=None):
        self.history.append({"role": "user", "content": text})
        return self._send(choice, form)

    def give_results(self, text):
        self.history += {
            "chat": [{"role": "tool", "tool_call_id": each, "content": text} for each in self.call_ids],
            "responses": [{"type": "function_call_output", "call_id": each, "output": text} for each in self.call_ids],
            "messages": [
                {
                    "role": "user",
                    "content": [
                        {"type": "tool_result", "tool_use_id": each, "content": text} for each in self.call_ids
                    ],
                }
            ],
        }[self.protocol]
        return self._send(None, None)

    def _options(self, **options):
        return {"model": "mini", "extra_body": self.extra} | {key: value for key, value in options.items() if value}

    def _chat(self, choice, form):
        options = self._options(
            messages=self.history,
            max_completion_tokens=self.max_tokens,
            reasoning_effort="low" if self.thinking else "none",
            tools=[{"type": "function", "function": {"name": n, "parameters": s}} for n, s in self.tools.items()],
            tool_choice={"type": "function", "function": {"name": choice}} if choice in self.tools else choice,
            response_format=form and {"type": "json_schema", "json_schema": {"name": "form", "schema": form}},
        )
        completions = self.server.openai.chat.completions
        if self.stream:
            with completions.stream(**options, stream_options={"include_usage": True}) as events:
                list(events)
                reply = events.current_completion_snapshot
        else:
            reply = completions.create(**options)
        message, self.usage = reply.choices[0].message, reply.usage
        self.history.append(message)
        calls = message.tool_calls or []
        self.call_ids = [call.id for call in calls]
        assert reply.choices[0].finish_reason in ("length", "tool_calls" if calls else "stop")
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        reasoning = getattr(message, "reasoning_content", None) or ""
        return Answer(reasoning, message.content or "", calls, reply.choices[0].finish_reason == "length")

    def _responses(self, choice, form):
        options = self._options(
            input=self.history,
            max_output_tokens=self.max_tokens,
            reasoning={"effort": "low" if self.thinking else "none"},
            tools=[{"type": "function", "name": name, "parameters": schema} for name, schema in self.tools.items()],
            tool_choice={"type": "function", "name": choice} if choice in self.tools else choice,
            text=form and {"format": {"type": "json_schema", "name": "form", "schema": form}},
        )
        if self.stream:
            with self.server.openai.responses.stream(**options) as stream:
                events = list(stream)
            reply = events[-1].response
            assert (
                "".join(each.delta for each in events if each.type.endswith("output_text.delta")) == reply.output_text
            )
        else:
            reply = self.server.openai.responses.create(**options)
        self.history += reply.output
        calls, self.usage = [item for item in reply.output if item.type == "function_call"], reply.usage
        self.call_ids = [call.call_id for call in calls]
        reasoning = "".join(part.text for item in reply.output if item.type == "reasoning" for part in item.content)
        calls = [(call.name, json.loads(call.arguments)) for call in calls]
        return Answer(reasoning, reply.output_text, calls, reply.status == "incomplete")

    def _messages(self, choice, form):
        options = self._options(
            messages=self.history,
            max_tokens=self.max_tokens,
            thinking=self.thinking and {"type": "adaptive"},
            tools=[{"name": name, "input_schema": schema} for name, schema in self.tools.items()],
            tool_choice=choice and ({"type": "tool", "name": choice} if choice in self.tools else {"type": "any"}),
            output_config=form and {"format": {"type": "json_schema", "schema": form}},
        )
        if self.stream:
            with self.server.anthropic.messages.stream(**options) as stream:
                reply = stream.get_final_message()
        else:
            reply = self.server.anthropic.messages.create(**options)
        self.history.append({"role": "assistant", "content": reply.content})
        calls, self.usage = [part for part in reply.content if part.type == "tool_use"], reply.usage
        self.call_ids = [call.id for call in calls]
        assert reply.stop_reason in ("max_tokens", *(["tool_use"] if calls else ["end_turn", "stop_sequence"]))
        texts = (
            "".join(getattr(part, kind) for part in reply.content if part.type == kind) for kind in ("thinking", "text")
        )
        return Answer(*texts, [(call.name, call.input) for call in calls], reply.stop_reason == "max_tokens")
