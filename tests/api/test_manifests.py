import json

import pytest

from batchyard_api import manifests

HEAD = "apiVersion: batchyard.dev/v1alpha1\nkind: InferenceModel\n"


def spec_of(text):
    (document,) = manifests.read(f"{HEAD}spec: {text}".encode())
    return document.content["spec"]


def refusal(data):
    with pytest.raises(manifests.UnreadableError) as caught:
        manifests.read(data if isinstance(data, bytes) else data.encode())
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("y", True), ("N", False), ("on", True), ("No", False), ("'y'", "y"), ("yEs", "yEs")],
        *[("~", None), ("", None), ("None", "None"), ("!!str 5", "5")],
        *[("010", 8), ("0o10", 8), ("0x10", 16), ("1_000", 1000), ("089", 89), ("-0", 0)],
        *[("1e3", 1000), ("8.0", 8), (".5", 0.5), ("1e999", "1e999")],
        *[("12:30", "12:30"), ("2024-01-01", "2024-01-01"), ("2ms", "2ms"), ("=", "=")],
        *[("{y: 1, 2: 3}", {"true": 1, "2": 3})],
    ],
)
def test_values_mean_what_they_do_to_kubectl(text, value):
    assert repr(spec_of(text)) == repr(value)


def test_anchors_and_merges():
    spec = spec_of("[&a {p: 1, q: 2}, *a, {<<: *a, q: 3}, {<<: [{p: 0}, *a]}]")
    assert spec == [{"p": 1, "q": 2}, {"p": 1, "q": 2}, {"p": 1, "q": 3}, {"p": 0, "q": 2}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_editors_save_them(encoding, newline):
    text = f"---\n# é\n{HEAD}spec:\n  a: é  \n---\n".replace("\n", newline)
    (document,) = manifests.read(text.encode(encoding))
    assert document.content["spec"] == {"a": "é"}
    assert document.line_of(("spec", "a", "absent")) == 6


def test_other_kinds_are_passed_over_but_a_misspelt_one_is_not():
    documents = [
        "apiVersion: v1\nkind: ConfigMap",
        "apiVersion: inference.networking.x-k8s.io/v1alpha2\nkind: InferenceModel",
        "just text",
        "apiVersion: batchyard.dev/v1alpha1\nkind: InferenceModle",
        "apiVersion: v1\nkind: InferenceModel",
        "kind: List\nitems:\n- {kind: Pod}\n- {kind: InferenceModel}",
    ]
    found = manifests.read("\n---\n".join(documents).encode())
    assert [each.line_of(("kind",)) for each in found] == [10, 13, 18]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: 1\nb:\n  c: 1\n  c: 2", "line 4: b.c: found a repeated key, first written on line 3"),
        ("a:\n\tb: 1", "line 2: (document): found a syntax error"),
        ("a: *nowhere", "a known anchor"),
        ("a: {{ .Values.name }}", "render it first"),
        ("a: .inf", "a finite number"),
        ("a: é".encode("latin-1"), "save the manifest as UTF-8"),
        ("[" * 101 + "1" + "]" * 101, "at most 100 levels"),
        ("[" * 100_000, "nesting"),
        (
            "- &a0 [1]\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(200)),
            "at most 100 levels",
        ),
        (
            "- &a0 [1]\n" + "".join(f"- &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
            "aliases included",
        ),
        (b" " * (manifests.LARGEST_FILE + 1), "at most 16777216 bytes"),
    ],
    ids=range(11),
)
def test_what_cannot_be_read_is_refused_with_its_cause(text, words):
    assert words in refusal(text)


def test_json_as_programs_write_it():
    content = {"kind": "InferenceModel", "note": "🚀 \\ud83d\\ude80 }\n{"}
    found = manifests.read(
        "".join(json.dumps(content, indent=n) + "\n" for n in (None, 2)).encode()
    )
    assert [(each.content, each.line_of(())) for each in found] == [(content, 1), (content, 2)]


def test_what_kubectl_stumbles_on_is_named():
    assert "quote the text" in refusal("source: {uri: https://host/model?a=1}")
    assert "no-break space" in refusal("a: 1\nkind:\xa0InferenceModel\nb: 2")
