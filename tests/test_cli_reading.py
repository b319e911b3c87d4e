"""Tables as people save them."""

import re

import numpy as np
import pytest

import decisionjax as dj
from decisionjax._cli._read import read_priors, read_problem

BENTO = dj.Problem(None, [[0, 3], [10, 1]], states=["fresh", "stale"])


@pytest.fixture
def save(tmp_path):
    def write(name, text):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


def problem(save, loss, likelihood="s,x\nfresh,1\nstale,1\n"):
    # The brackets would make a pattern of the name.
    return read_problem(save("seen.csv", likelihood), save("loss[1].csv", loss), normalize=False)


@pytest.mark.parametrize(
    "text",
    [
        "s;eat;café\nfresh;0;3,5\nstale;1250;-1\n",
        "s\teat\tcafé\nfresh\t0,0\t3,5\nstale\t1250,0\t-1,0",
        "\ufeff,eat,café\r\nstale,1250,-1\nfresh,0,3.5\r\n",
        "Losses, 2024\n\ns,eat,café\n,,\nfresh,0,3.5\n  \nstale,1250,-1\n\n",
        ";Losses;;;\n;s;eat;café;\n;fresh;0;3,5;\n;stale;1.250;−1;\n",
        's , eat ,cafe\u0301\n fresh\u00a0, 0 ,350%\n"stale","1,250", -1.0\n',
        's,eat,café\nfresh,0,"3,5"\nstale,"1 250,0",-1e0\n',
    ],
)
def test_saved_forms_give_the_clean_table(save, text):
    found = problem(save, text)
    assert found.actions == ("eat", "café")
    np.testing.assert_array_equal(found.loss, [[0, 3.5], [1250, -1]])


@pytest.mark.parametrize("labels", [("007", "NA"), ("#1", "'a"), ("a&amp;b;", "c\td"), ("7", "07")])
def test_labels_stay_as_typed(save, labels):
    text = "s,{0},{1}\n{0},1,0\n{1},0,1\n".format(*labels)
    found = problem(save, text, text)
    assert found.states == found.observations == found.actions == labels


def test_a_point_between_commas_is_decimal(save):
    assert problem(save, "s,a\nfresh,1.250\nstale,2\n").loss[0, 0] == 1.25


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("s,a,b\nfresh,0,\nstale,1,2\n", "row 'fresh', column 'b': the cell is empty"),
        ("s,a,b\nfresh,0,1\nstale,1\n", "row 'stale', column 'b': the cell is empty"),
        ("s,a,b\nfresh,0,NaN\nstale,1,2\n", "row 'fresh', column 'b': 'NaN' is not a finite"),
        ("s;a;b\nfresh;0;1.250\nstale;1;2\n", "column 'b': '1.250' is ambiguous"),
        ('s,a,b\nfresh,0,"1,250"\nstale,1,2\n', "column 'b': '1,250' is ambiguous"),
        ("s,a,b\nfresh,0,3\nstale,1,2,5\n", "row 'stale' has more cells"),
        ('"a","b"\n"fresh",0,3\n"stale",1,2\n', "col.names=NA"),
        ("fresh,0,3\nstale,10,1\n", "looks like data"),
        ("s,a,a\nfresh,0,3\nstale,1,2\n", "repeats the label 'a'"),
        ("s,a,b\nfresh,0,3\nfresh,1,2\n", "repeats the label 'fresh'"),
        ("s,,b\nfresh,0,3\nstale,1,2\n", "column 2 has no heading"),
        ("s,a,b\nfresh,0,3\nstael,1,2\n", "unknown label 'stael'"),
        ("s,fresh,stale\na,0,3\nb,1,2\n", "transposed"),
        ("s,a,b,Total\nfresh,0,3,3\nstale,1,2,3\n", "column 'Total' is the sum"),
        ('s,a,b\n"fresh,0,3\nstale,1,2\n', "unclosed quote"),
        (b"s,caf\xe9\nfresh,0\nstale,1\n", "not UTF-8"),
        ("", "is empty"),
    ],
)
def test_faults_are_named(save, text, cause):
    with pytest.raises(ValueError, match=r"loss\[1\]\.csv.*" + re.escape(cause)):
        problem(save, text)


@pytest.mark.parametrize(
    "text",
    [
        "state,p\nstale,0.1\nfresh,0.9\n",
        "stale;0,1\nfresh;0,9\n",
        ",0\nfresh,0.9\nstale,0.1\n",
        "stale;fresh\n0,1;0,9\n",
        "My belief\nfresh\tstale\n0,9\t0,1\n",
        '"","fresh","stale"\n"1",0.9,0.1\n',
    ],
)
def test_a_prior_runs_down_or_across(save, text):
    assert read_priors(save("prior.csv", text), BENTO).values.tolist() == [[0.9, 0.1]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("fresh,stale\n0.5,0.5\n0.5,0.6\n", "row 2 sums to 1.1"),
        ("fresh,stale\n0.5,0.5\n0.5,\n", "row 2 below the header, column 'stale'"),
        ("fresh,stale\n0.5,0.5\n0,5,0,5\n", "more cells"),
        ("fresh,stale\n" + "1,0\n" * 3000 + "1,0,,,1\n", "cannot be told apart"),
        ("0.5,0.5\n0.1,0.9\n0.2,0.8\n", "lacks the label 'fresh'"),
        ("state,p\nfresh,1.2\nstale,-0.2\n", "prior['stale'] is -0.2"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_priors_are_named(save, text, cause):
    with pytest.raises(ValueError, match=r"priors\.csv.*" + re.escape(cause)):
        read_priors(save("priors.csv", text), BENTO)
