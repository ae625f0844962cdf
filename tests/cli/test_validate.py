import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from batchyard_cli.main import app
from tests.support import graphs
from tests.support.manifests import tensor, write

EXAMPLES = Path(__file__).parents[2] / "examples"
DIGITS = (EXAMPLES / "digits/digits.yaml").read_text()


def validate(*arguments, **options):
    result = CliRunner().invoke(
        app, ["validate", *map(str, arguments)], catch_exceptions=False, **options
    )
    return result.exit_code, result.output


def test_the_examples_are_valid():
    assert validate(EXAMPLES / "digits") == (0, "valid: digits\n")
    assert validate("-R", "--config-only", EXAMPLES)[0] == 0


def test_a_problem_has_its_file_line_field_and_fix(tmp_path):
    path = tmp_path / "digits.yaml"
    path.write_text(DIGITS.replace("maxSize", "maxsize"))
    assert validate(path) == (
        1,
        f"{path}:17: error in digits: spec.batching.maxsize\n"
        "  found:    an unknown field\n"
        "  expected: one of maxSize, maxDelay, split, merge, verify, pad, preferredSizes, "
        "preserveOrder, derivedInputs\n"
        '  fix:      did you mean "maxSize"?\n\n'
        "invalid: 1 problem\n",
    )


def test_json_output_from_standard_input():
    code, output = validate("-", "-o", "json", input=DIGITS.replace("name: digit,", "name: y,"))
    report = json.loads(output)
    assert (code, report["valid"], report["warnings"]) == (1, False, [])
    assert [(p["line"], p["path"], p["found"]) for p in report["problems"]] == [
        (14, "spec.outputs[0].name", "true")
    ]


def test_config_only_does_not_look_at_the_model_file(tmp_path):
    path = write(tmp_path, graphs.identity(), inputs=[tensor("x", "FP64")])
    assert (validate(path)[0], validate(path, "--config-only")[0]) == (1, 0)


def test_a_volume_is_a_warning_unless_a_copy_is_mounted(tmp_path):
    path = write(
        tmp_path, graphs.identity(), source={"uri": "pvc://c"}, inputs=[tensor("x", "FP64")]
    )
    code, output = validate(path)
    assert code == 0
    assert "the model file was not checked" in output
    assert validate(path, "--mount", f"pvc://c={tmp_path}")[0] == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no InferenceModel"),
        ("kind: ConfigMap", "no InferenceModel"),
        ("a: [", "syntax error"),
        (DIGITS + DIGITS, "a repeated key"),
        (f"{DIGITS}---\n{DIGITS}", "the same model as at"),
    ],
    ids=range(5),
)
def test_files_that_are_invalid_as_a_whole(tmp_path, text, words):
    (tmp_path / "a.yaml").write_text(text)
    code, output = validate(tmp_path, "--config-only")
    assert code == 1
    assert words in output


@pytest.mark.parametrize(
    "arguments", [[], ["nowhere.yaml"], [EXAMPLES, "--mount", "x"], [EXAMPLES, "--fast"]]
)
def test_a_wrong_command_line_exits_with_2(arguments):
    assert validate(*arguments)[0] == 2


def test_help_imports_nothing_heavy():
    code = "import sys, batchyard_cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "pydantic", "grpc", "onnxruntime", "kopf"} & {*loaded}
