import contextlib
import random

import pytest

import jaxbayes as jb
from jaxbayes.structural.simultaneous.equations import read_system
from jaxbayes.structural.syntax.modifiers import Modifier
from jaxbayes.structural.syntax.parser import parse

CLEAN = "f =~ x1 + a*x2 + x3\ny ~ f + -0.5*z\nx1 ~~ x2\ny ~ 1\nd := a^2 - 1"
FRAGMENTS = [
    *["f", "g", "x1", "x2", "y.1", "é", "a", "b", "NA", "c", "start", "equal", "label", "sqrt"],
    *["1", "0", "-1", "2.5", ".5e3", "1e999", "`a b`", '"f=~x2"', "'", '"', "`", '""', "\\", "\0"],
    *["=~", "~", "~~", ":=", "==", "<", "|", ":", "?", "+", "+", "*", "*", "-", "/", "^", "(", ")"],
    *[",", ";", "\n", "\n", "\r\n", "#", "!", " ", "\t", "²", "٣", "lambda", "_0"],
    *["rep", "lower", "upper", "group", "level", "t1", ">", "~*~", "pnorm", "="],
]
OTHER_STATEMENTS = [
    *["a == 2 - b", "(a + b)/2 > 0", "-a < b^2", "a >= 1", "p := pnorm(a)", "ph =~ 0"],
    *["x1 | t1 + a*t2", "x1 ~*~ c(1,NA)*x1", "y.1 ~ a*x1:x2", "x1:x2 ~~ x3"],
]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(" ", ""),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ";"),
        CLEAN.replace("\n", " ;  # a note; x ~ y\n\n  ! another\n"),
        CLEAN.replace("+ ", "+ # more\n\t"),
        CLEAN.replace(" +", "\n +").replace(" - 1", "\n - 1"),
        CLEAN.replace(" =~ ", "\n= ~\n"),
        "\ufeff" + CLEAN.replace(" ", "\xa0").replace("~", "˜").replace("-", "−"),
        CLEAN.replace("-0.5", "(-5e-1)").replace("a*x2", 'label("a")*x2'),
        CLEAN.replace("a*x2", "x2 + a*x2"),
        f"my.model <- ' # it's this one\n{CLEAN}\n'\n",
        CLEAN.split("\n"),
    ],
)
def test_spacing_comments_and_line_ends_parse_equal(text):
    assert parse(text) == parse(CLEAN)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("f =~ (1/4)*x + 1/2*y + 2^-1*z + sqrt(4)*w", "f =~ 0.25*x + 0.5*y + 0.5*z + 2*w"),
        ("f =~ rep(a, 2)*x + c(0, rep(c(1, NA), 2))*y", "f =~ c(a, a)*x + c(0, 1, NA, 1, NA)*y"),
        ("f =~ NA*x + y; f =~ a*x; f =~ lower(0)*x", "f =~ NA*a*lower(0)*x + y"),
        ("x ~~ a*y; y ~~ start(2)*x", "x ~~ a*start(2)*y"),
        ("y ~ a*x\n(a + 1) >= 0", "y ~ a*x; (a + 1) > 0"),
    ],
)
def test_equivalent_syntax_parses_equal(text, expected):
    assert parse(text) == parse(expected)


def test_modifiers():
    terms = parse("f + g =~ NA*a*x1 + c(1, b)*x2 + start(2)*`x 3` + 3?x4").terms
    assert [term.left for term in terms] == list("ffffgggg")
    assert {term.right: term.modifiers for term in terms} == {
        "x1": (Modifier("NA", "a"),),
        "x2": (Modifier(1.0), Modifier(label="b")),
        "x 3": (Modifier(start=2.0),),
        "x4": (Modifier(start=3.0),),
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a == b", "uses 'b', which is not the label"),
        ("a > 0 > a", "cannot be part"),
        ("g <~ x1 + x2", "composites"),
        ("x1 | u1", "a threshold"),
        ("f | t1", "an observed ordinal variable"),
        ("x1 ~*~ x2", "one variable on both sides"),
        ("x1 ~*~ 0*x1", "scale factor at 0"),
        ("x1 ~~ x1; x1 | t1", "parameterization='theta'"),
        ("y ~ f:x1", "interaction with a latent"),
        ("g =~ x1:x4", "not a range"),
        ("f =~ b*x2", "both the modifiers"),
        ("y ~ (1/0)*x1", "finite number"),
        ("y ~ rep(a, 1e9)*x1", "at most 1000"),
        ("y ~ lower(a)*x1", "must be a number"),
        ("group: 2", "must lie in a group: block"),
        ("y ~ x1 + x2 + x1*x2", "not a product"),
        ("level: 1", "multilevel.*cluster="),
        ('y ~ prior("normal(0,1)")*x1', "sample.priors="),
        ('efa("e")*g =~ x1', "efa"),
        ("y ~ x1 x2", "expected"),
        ("y ~ x1 - x2", "expected"),
        ("y ~ x1 +", "end of the statement"),
        ("x4", "one of =~"),
        ("y ~ y", "both sides"),
        ("y ~ 1*x1 + 2*x1", "both the modifiers"),
        ("x2 ~ f", "repeats"),
        ("y ~ c(1, 2)*x1", "2 groups"),
        ("x1 ~~ -1*x1", "below zero"),
        ("d := a *", "not complete"),
        ("d := eval(a)", "cannot be part"),
        ("d := aa", "Did you mean 'a'"),
        ("d := d + 1", "itself"),
        ("a := 2", "taken"),
        ("d := " + "(" * 500 + "a" + ")" * 500, "400 symbols"),
    ],
)
def test_syntax_error_names_the_line(line, message):
    with pytest.raises(jb.InputError, match=f"^Line 3.*{message}"):
        jb.SEM(f"f =~ x1 + a*x2 + x3\n\n{line}")


@pytest.mark.parametrize(
    "text", ["", "# only this", None, 3, ["f =~ x", 3], "x" * 2_000_000, "f =~ g; g =~ f"]
)
def test_empty_or_invalid_model_raises_input_error(text):
    with pytest.raises(jb.InputError):
        jb.SEM(text)


def random_model(rng):
    names = ["f", "g", "x1", "x2", "x3", "y.1", "`a b`", "c", "NA"]
    modifiers = [
        "",
        "",
        "",
        "a*",
        "b*",
        "NA*",
        "-2*",
        "1e-7*",
        "c(a,NA)*",
        "c(NA,1)*",
        "start(c(1,NA))*",
        "lower(-1)*",
        "upper(c(2,NA))*",
        "rep(a,2)*",
        "c(rep(1,1),NA)*",
        "(1/3)*",
        "sqrt(2)*",
    ]

    def statement():
        if rng.random() < 0.2:
            return rng.choice(OTHER_STATEMENTS)
        if rng.random() < 0.2:
            return (
                f"d{rng.randrange(9)} := {rng.choice(['a*b', '-a^2/(1+b)', 'sqrt(abs(a))', '2'])}"
            )
        op, (left, *rights) = rng.choice(["=~", "~", "~~"]), rng.sample(names, rng.randint(2, 4))
        rights += ["1"] * (op == "~" and rng.random() < 0.3)
        return (
            left
            + op
            + "+".join(rng.choice(modifiers) + rng.choice(modifiers[:5]) + x for x in rights)
        )

    blocks = ["\n".join(statement() for _ in range(rng.randint(1, 3))) for _ in range(2)]
    return blocks[0] if rng.random() < 0.9 else "group: 1\n{}\ngroup: b c\n{}".format(*blocks)


def test_random_text_raises_or_round_trips():
    rng, accepted = random.Random(0), 0
    for _ in range(6000):
        text = random_model(rng)
        for _ in range(rng.choice([0, 0, 1, 1, 3, 20])):
            offset = rng.randint(0, len(text))
            text = text[:offset] + rng.choice(FRAGMENTS) + text[offset + rng.randrange(3) :]
        with contextlib.suppress(jb.InputError):
            read_system(text, ())
        try:
            syntax = parse(text)
        except jb.InputError:
            continue
        accepted += 1
        assert parse(str(syntax)) == syntax, text
        with contextlib.suppress(jb.InputError):
            assert str(jb.SEM(text)) == str(syntax)
    assert 1000 < accepted < 4500
