import hashlib

from gateway.config.rules import BusinessKey, Rule
from gateway.core.identity import Intent, differing_fields, identify, without


def sha(text):
    return hashlib.sha256(text.encode()).digest()


def test_digests_are_the_ones_that_ledgers_were_written_with():
    def call(**names):
        return identify(Intent("p", "u", "t", {"n": 1}, "r", **names), Rule(key=BusinessKey((("n",),))), {})

    content = sha('["content","p","u","t",{"n":1}]')
    assert call().content == content
    assert call().primary.digest == sha(f'["inferred","r","{content.hex()}"]')
    assert call(key="k").primary.digest == sha('["key","p","u","k"]')
    assert call(step="s").primary.digest == sha('["step","p","r","s","u","t",null]')
    assert (call().business.digest, call().business.fingerprint) == (
        sha('["business","u","t",["1"]]'),
        sha('["compared",{"n":1}]'),
    )


def test_ignore_reaches_nested_and_dotted_names_and_leaves_the_arguments_alone():
    arguments = {"a": {"why": 1, "n": 2}, "meta": {"why": 1}, "x.y": 1}
    assert without(arguments, (("a", "why"), ("meta", "why"), ("x", "y"))) == {"a": {"n": 2}}
    assert arguments == {"a": {"why": 1, "n": 2}, "meta": {"why": 1}, "x.y": 1}


def test_differing_fields_are_named_by_path():
    assert differing_fields({"a": {"b": 1, "c": 1}, "d": None, "e": 1}, {"a": {"b": 2, "c": 1}, "e": True}) == [
        "a.b",
        "d",
        "e",
    ]
