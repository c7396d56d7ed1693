"""Reading and writing ads, checked against HTCondor's own bindings."""

import classad2
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT

from pilotcg.batch.htcondor.ads import Ad, format_ad

awkward = st.text(st.sampled_from("\"\\\n\r\t\x1b ;[]{}=$()#'aé,/*"), max_size=12) | st.text(max_size=12)


@pytest.mark.parametrize("name", ["job.ad", "machine.ad"])
def test_real_ads_read_as_htcondor_reads_them(name):
    text = (ROOT / "tests/data" / name).read_text()
    ours, theirs = Ad(text), classad2.parseOne(text)
    for attribute, value in theirs.items():
        is_positive = type(value) in (int, float) and value > 0
        assert ours.string(attribute.upper()) == (value if type(value) is str else None), attribute
        assert ours.positive_number(attribute.lower()) == (value if is_positive else None), attribute


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("2048", 2048),
        ("2.048E+03", 2048),
        ("(512.5)", 512.5),
        ("1 + 2", None),
        ("(1) + (2)", None),
        ("undefined", None),
        ("error", None),
        ('"2048"', None),
        ("-1", None),
        ("nan", None),
        ("inf", None),
        ("ifThenElse(a, 1, 2)", None),
    ],
)
def test_only_a_literal_is_a_number(text, number):
    assert Ad(f"MEMORY={text}\r\n").positive_number("Memory") == number


@given(st.text('"\\ a=é$', max_size=10))
def test_strings_read_back_as_htcondor_wrote_them(value):
    assert Ad(classad2.ClassAd({"A": value, "B": 1}).printOld()).string("a") == value


def test_an_expression_of_strings_is_no_string():
    assert Ad('A = "x" + "y"').string("A") is None


@given(awkward)
def test_written_strings_stay_inside_their_quotes(value):
    text = format_ad({"A": value, "L": [value, value], "Z": 1})
    old = classad2.parseOne(text, classad2.ParserType.Old)
    assert (sorted(old), type(old["A"]), len(old["L"]), old["Z"]) == (["A", "L", "Z"], str, 2, 1)
    new = classad2.ClassAd("[" + ";".join(text.split("\n")) + "]")
    assert new["A"] == value.replace("\0", "?")
