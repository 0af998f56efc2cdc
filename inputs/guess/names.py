"""What a column's name suggests. Each pattern matches whole words of the name."""

import re

LABELS = (
    "label",
    "(is|has|was)?(clicked|click|clk)",
    "target|y|(is)?(converted|conversion|response|purchased|bought|positive)",
)
USERS = (
    "user|uid",
    "customer|visitor|member|reviewer|household|client|account",
    "session|device|cookie",
)
ITEMS = (
    "item|product|movie|article|song|track|video|book|news|goods|content|iid|sku|asin|isbn",
    "ad|adgroup|creative|offer|listing|business|game|app|artist",
)
"""These three go from the surest names to the least sure."""

TIMES = "time|.*stamp|timeframe|ts|dt|(date|event|unix|review)time|.*date|created|when|day"
BEHAVIOURS = "behaviou?r|action|event|btag|interaction"
HISTORIES = "hist|history|histories|his|seq|sequence|list|clicked|click|clicks|past|last|prev|recent|viewed|bought"
SLATES = "inview|impressions|candidates|shown|slate|displayed|exposed"
TAGS = "tags?|genres?|keywords?"
REQUESTS = "row|index|unnamed|request|req|impression|session|slate|trace"
OF_ITEMS = "(category|cate|cat|brand|genres?|department|author|seller|shop)(id)?"
AMOUNTS = (
    "price|amount|cost|value|score|count|cnt|num|quantity|qty|duration|rate|ratio|ctr|age|size|distance|income|total"
    "|days|hours|minutes|seconds|len|length|width|height|percent|percentage|pct|followers|fans|views|clicks|likes"
)
CODES = (
    f".*id|ids|idx|key|code|level|type|group|class|bucket|range|segment|{OF_ITEMS}|tag|city|country|region|zip|zipcode"
    f"|postcode|campaign|store|{'|'.join(USERS + ITEMS)}"
)
CIRCUMSTANCES = (
    "weekend|weekday|holiday|night|mobile|desktop|ios|android|device|platform|gender|sex|male|female|verified|new"
    "|subscriber|member|premium|vip|logged|promo|promotion|sale|discount|discounted"
)
"""Flags that describe the user, the item or the moment, and so are no labels."""

REACTIONS = (
    "(is|has)?(label|click(ed)?|clk|like[ds]?|dislike[ds]?|hated?|follow(ed)?|comment(ed)?|forward(ed)?|shared?"
    "|fav|favou?rited?|collect(ed)?|cart|buy|bought|purchased?|order(ed)?|paid|pay|convert(ed)?|conversion|install(ed)?"
    "|cvr|ctcvr|finish(ed)?|completed?|completion|skip(ped)?|enter(ed)?|view(ed)?|watch(ed)?|play(ed)?|read|dwell|stay"
    r"|spent|scroll|rating|rated|revenue|gmv|reward)\d?"
)
MEASURES = "time|duration|ratio|percent|percentage|pct|depth|progress|amount|value|page|seconds"
"""With a reaction, these say how much of it there was, as in play_time."""
EARLIER = r"past|hist|history|prev|previous|prior|last|recent|before|avg|mean|total|count|cnt|num|n|\d+[dhw]"

_SUFFIXES = "id|key|no|nr|idx|index|uuid|guid|hash|hashed|pseudo|code|flag|at|ms|s|sec|us|ns|utc|token|float"


def words_of(name: str) -> list[str]:
    """userId has the words user and id."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def essence(words: list[str]) -> list[str]:
    """Without the endings that say how a value is written. The last word is then what the column holds."""
    words = list(words)
    while len(words) > 1 and re.fullmatch(_SUFFIXES, words[-1]):
        words.pop()
    return words
