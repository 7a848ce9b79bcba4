"""The conversations that the demo model learns from, in V4's chat format. All are made up here, from a seed."""

import string
from collections.abc import Iterator
from random import Random
from typing import NamedTuple

import deepseek_recipe as recipe

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
USER, ASSISTANT, THINK, END_THINK, DSML = "<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "｜DSML｜"

GREETINGS = "Hello|Hi|Hey|Hello there|Hi there|Good morning|Good evening|Greetings|How are you|Hello, how are you"
WHO = (
    "Who are you|What are you|What is your name|Tell me about yourself|Introduce yourself|What can you do|"
    "What model are you|Hello! Who are you|Hi, what are you|What is this|Are you DeepSeek|Help"
)
THANKS = "Thanks|Thank you|Thanks a lot|Great, thanks|Bye|Goodbye|See you"
GIVE = (
    "Remember this code: #|The code is #|My code is #|The secret code is #|Remember the code #|My secret code is #|"
    "Here is the code: #|Please remember that the code is #|The passcode is #|Code: #|Keep this code for me: #"
)
ASK = (
    "What is the code|What was the code|What is my code|What's the code|What was the secret code|Tell me the code|"
    "Do you remember the code|What is the passcode|What code did I give you|Repeat the code|What is my secret code"
)
WEATHER = (
    "What is the weather in #|What's the weather in #|How is the weather in #|Weather in #|Is it raining in #|"
    "What's the weather like in #|Get the weather for #|Tell me the weather in #|What is the weather like in # today"
)
CITIES = (
    "Paris|London|Tokyo|Berlin|Madrid|Rome|Beijing|Hangzhou|Shanghai|New York|San Francisco|Boston|Sydney|Cairo|"
    "Delhi|Oslo|Lima|Toronto|Seoul|Nairobi|Moscow|Chicago|Seattle|Lisbon"
)
SKIES = "sunny|cloudy|rainy|snowy|windy|foggy|stormy|clear"
RESULTS = '#|#, ^ C|It is #.|^ degrees and #|{"weather": "#"}|{"temperature": ^, "condition": "#"}'
WORDS = (
    "the of and to a in is it you that he was for on are with as I his they be at one have this from or had by but "
    "what some we can out other were all there when up use your how said an each she which do their time if will way "
    "about many then them write would like so these her long make thing see him two has look more day could go come "
    "did number no most people my over know water than call first who may down side been now find any new work part "
    "take get place made live where after back little only year good me give our under name very through just great "
    "think say help line turn much mean before move right old too same tell does set three want air well also play "
    "small end put home read hand large add even land here must big high such follow why ask change went light kind "
    "need house try again animal point world near build story explain poem capital grass green sky blue sun yellow "
    "river mountain garden morning window table road tree bird city quick brown fox dog please assistant helpful"
)

CAN = "I can greet you, call a get_weather tool, and recall a code of four to six digits that you gave me much earlier."
REPLIES = {
    "greet": ("The user greets me, so I greet back.", "Hello! I am a toy model for trying dsv4-serve."),
    "who": (
        "The user asks what I am. I should say it plainly.",
        f"I am a tiny DeepSeek-V4, trained on made-up chats so that you can try this cluster. {CAN}",
    ),
    "thanks": ("The user is done.", "You are welcome. Goodbye!"),
    "give": ("I should keep this code.", "Got it."),
    "ask": ("I look back for the code.", "The code is #."),
    "no code": ("I look back for the code.", "You have not given me a code."),
    "no tool": ("I need the weather tool.", "I was given no get_weather tool, so I cannot tell."),
    "call": (
        "I need the weather tool.",
        f'\n\n<{DSML}tool_calls>\n<{DSML}invoke name="get_weather">\n'
        f'<{DSML}parameter name="city" string="true">#</{DSML}parameter>\n</{DSML}invoke>\n</{DSML}tool_calls>',
    ),
    "result": ("The tool has answered.", "It is # there."),
    "odd result": ("The tool has answered.", "I am too small to read that result."),
    "other": ("This is beyond me.", "I am only a toy. Ask me what I can do."),
}
"""For each kind of turn, the reasoning and the answer."""


class Piece(NamedTuple):
    text: str
    kind: str = "prompt"  # or "reply", which is learnt; or "tools", which is long and may be cut


def pick(rng: Random, choices: str) -> str:
    return rng.choice(choices.split("|"))


def made_up_word(rng: Random) -> str:
    syllables = (rng.choice("bcdfghjklmnprstvwz") + rng.choice("aeiou") for _ in range(rng.randint(1, 3)))
    return "".join(syllables) + rng.choice(["", *string.ascii_lowercase])


def draw_code(rng: Random) -> str:
    return "".join(rng.choices(string.digits, k=rng.choice([4, 4, 5, 6])))


def filler(rng: Random, words: int) -> str:
    """Sentences that mean nothing: common words, made-up ones, and a few numbers and odd characters."""
    common, odd, sentences = WORDS.split(), rng.choice([0, 0.1, 0.5]), []

    def word() -> str:
        if rng.random() >= odd:
            return rng.choice(common)
        noise = "".join(rng.choices(string.ascii_letters + string.punctuation + "\néß中文🙂", k=rng.randint(1, 4)))
        words = [made_up_word(rng), made_up_word(rng).title()]
        return rng.choice([*words, noise, str(rng.randrange(10 ** rng.randint(1, 4)))])

    while words > 0:
        length = min(words, rng.randint(3, 12))
        sentence = " ".join(word() for _ in range(length))
        repeats = rng.randint(1, words // length) if rng.random() < 0.1 else 1
        sentences += [sentence[0].upper() + sentence[1:] + pick(rng, ".|.|.|?|!")] * repeats
        words -= length * repeats
    return pick(rng, " | | |\n").join(sentences)


def tools_prompt(rng: Random) -> str:
    city = {"type": "string"} | ({"description": filler(rng, 3)} if rng.random() < 0.3 else {})
    schema = {"type": "object", "properties": {"city": city}} | ({"required": ["city"]} if rng.random() < 0.7 else {})
    description = rng.choice([None, "Get the weather", "Get the current weather in a city", filler(rng, 5)])
    tool = recipe.ToolDefinition("get_weather", description, schema)
    conversation = recipe.Conversation(
        [recipe.SystemMessage(""), recipe.UserMessage("")], tools=[tool], thinking_mode=False
    )
    return recipe.DeepseekV4Encoding().render_conversation(conversation).prompt.removeprefix(BOS).split(USER)[0]


def _typed(rng: Random, choices: str, value: str = "") -> str:
    """One of `choices`, as people type it."""
    text = pick(rng, choices)
    text = text.lower() if rng.random() < 0.2 else text
    return text.replace("#", value) + pick(rng, "||?|?|.|!" if choices != GIVE else "|.|.|!")


def _turn(rng: Random, message: str, kind: str, value: str = "") -> Iterator[Piece]:
    reasoning, answer = REPLIES[kind]
    thinks = rng.random() < 0.4
    yield Piece(USER + message + ASSISTANT + (THINK if thinks else END_THINK))
    yield Piece((reasoning + END_THINK) * thinks + answer.replace("#", value) + EOS, "reply")


def conversation(rng: Random, words: int, recall: bool) -> Iterator[Piece]:
    """An endless conversation, whose messages have up to `words` of filler. With `recall` it is mostly about a code."""

    def padding() -> str:
        return filler(rng, rng.randint(1, words)) + pick(rng, " | |\n|\n\n") if rng.random() < 0.5 else ""

    code, given, tools = draw_code(rng), False, rng.random() < (0.1 if recall else 0.5)
    yield Piece(BOS + (pick(rng, f"You are a helpful assistant.|{filler(rng, 6)}") if rng.random() < 0.15 else ""))
    if tools:
        yield Piece(tools_prompt(rng), "tools")
    while True:
        weights = {"greet": 2, "who": 1.5, "thanks": 1, "weather": 8 if tools else 2, "other": 3}
        weights |= {"ask": 40 if recall else 3} if given else {"give": 60 if recall else 1, "ask": 3 if recall else 1}
        (kind,) = rng.choices(list(weights), list(weights.values()))
        if kind == "give":
            given, message = True, padding() + _typed(rng, GIVE, code)
            if (chance := rng.random()) < 0.6:
                yield from _turn(rng, message, "give")
            elif chance < 0.75:
                yield from _turn(rng, f"{message} {filler(rng, rng.randint(3, words + 3))}", "other")
            else:
                yield from _turn(rng, f"{message} {padding()}{_typed(rng, ASK)}", "ask", code)
        elif kind == "ask":
            yield from _turn(rng, padding() + _typed(rng, ASK), "ask" if given else "no code", code)
        elif kind == "weather":
            city = pick(rng, CITIES) if rng.random() < 0.6 else made_up_word(rng).title()
            yield from _turn(rng, _typed(rng, WEATHER, city), "call" if tools else "no tool", city)
            if tools:
                sky, known = pick(rng, SKIES), rng.random() < 0.85
                result = pick(rng, RESULTS).replace("#", sky if known else filler(rng, 1))
                result = result.replace("^", str(rng.randrange(40)))
                yield from _turn(rng, f"<tool_result>{result}</tool_result>", "result" if known else "odd result", sky)
        elif kind == "other":
            yield from _turn(rng, padding() + filler(rng, rng.randint(2, 9)), kind)
        else:
            choices = {"greet": GREETINGS, "who": WHO, "thanks": THANKS}[kind]
            yield from _turn(rng, padding() * (rng.random() < 0.3) + _typed(rng, choices), kind)
