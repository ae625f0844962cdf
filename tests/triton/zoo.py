"""One repository with a model for each rule, and requests with the answers that they must get."""

import numpy as np
from tritonclient.utils import InferenceServerException

from tests.support import graphs
from tests.support.manifests import tensor
from tests.support.triton import ONNX, PYTHON, add, chain, code, port, ports, step, steps

BATCH, MERGE, SCALAR = "max_batch_size: 8", "dynamic_batching {}", "reshape {}"
CALL = """\
reply = pb.InferenceRequest(model_name="double_it", inputs=[pb.Tensor("x", x)], requested_output_names=["y"]).exec()
y = pb.get_output_tensor_by_name(reply, "y").as_numpy() + 1"""
FILL = """\
late = pb.Tensor("y", y := np.zeros(4, np.float32))
y[:] = x + 1
return pb.InferenceResponse([late, pb.Tensor("spare", x), pb.Tensor("spare", x)])"""
DESCRIBED = (
    ports(more="reshape { shape: 4 }"),
    MERGE,
    'instance_group [{ name: "g" kind: KIND_CPU }, {}]',
    "version_policy { all {} } model_transaction_policy { decoupled: false }",
    'optimization { graph { level: 1 } } metric_tags { key: "team" value: "a" }',
)
ROWS = np.float32([[1, 2, 3, 4], [5, 6, 7, 8]])
BAD = "INVALID_ARGUMENT"


def build(root):
    add(root, "double_it", ONNX, BATCH, ports(), MERGE, model=graphs.times(2, ["batch", 4]))
    warm_up = 'model_warmup { batch_size: 2 inputs { key: "x" value { data_type: TYPE_FP32 dims: 4 input_data_file: "x" } } }'
    levels = (
        "dynamic_batching { priority_levels: 2 default_priority_level: 2 preferred_batch_size: 2 }"
    )
    home = add(root, "tuned", ONNX, BATCH, ports(), warm_up, levels, model=graphs.identity())
    (home / "warmup").mkdir()
    ROWS.tofile(home / "warmup/x")
    add(root, "bare", model=graphs.unary("Neg"))
    add(root, "whole", ONNX, ports(), model=graphs.times(3, [4]))
    add(
        root,
        "flat",
        ONNX,
        BATCH,
        ports("[2, 2]", more="reshape { shape: 4 }"),
        model=graphs.times(2, ["batch", 4]),
    )
    add(root, "one", ONNX, BATCH, ports("1", more=SCALAR), model=graphs.times(2, ["batch"]))
    for version in 1, 2, 3:
        policy = "version_policy { latest { num_versions: 2 } }"
        add(
            root,
            "aged",
            ONNX,
            BATCH,
            ports(),
            policy,
            model=graphs.times(version, ["batch", 4]),
            version=version,
        )
    labelled = port("output", "y", more='label_filename: "names.txt"')
    home = add(root, "named", ONNX, BATCH, port("input", "x"), labelled, model=graphs.identity())
    (home / "names.txt").write_bytes(b"a\nb\nc\ncaf\xe9\n")
    ragged = graphs.graph(
        [
            graphs.node("ReduceSum", "counts", "total"),
            graphs.node("Div", "total total", "unit"),
            graphs.node("Add", "x unit", "y"),
        ],
        [tensor("x", shape=[-1]), tensor("counts", shape=[-1])],
        [tensor("y", shape=[-1])],
    )
    add(
        *(root, "ragged", ONNX, BATCH, MERGE),
        *(port("input", "x", "-1", more="allow_ragged_batch: true"), port("output", "y", "-1")),
        'batch_input { kind: BATCH_ELEMENT_COUNT target_name: "counts" data_type: TYPE_FP32 source_input: "x" }',
        'batch_output { kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "y" source_input: "x" }',
        model=ragged,
    )
    add(
        root,
        "shout",
        PYTHON,
        BATCH,
        ports("1", "STRING"),
        MERGE,
        model=code("y = np.array([[row[0].upper()] for row in x], object)"),
    )
    add(root, "crops", BATCH, ports(), model=code("y = np.repeat(x, 2, axis=0)"))
    add(root, "caller", PYTHON, BATCH, ports(), model=code(CALL))
    add(root, "broken", PYTHON, BATCH, ports(), model=code("y = 1 / 0"))
    sizes = port("input", "x", "[-1, -1]"), port("output", "y", "2")
    add(root, "sizes", PYTHON, *sizes, model=code("y = np.float32(x.shape)"))
    # Triton passes on whatever shape Python code returns.
    words = port("input", "x"), port("output", "y", "-1", "STRING")
    add(root, "words", PYTHON, BATCH, *words, model=code("y = np.array([b'w'] * len(x), object)"))
    add(root, "reader", BATCH, *words, chain("double_it", "words"))
    add(root, "reader_in", BATCH, *words, chain("reader"))
    one_word = port("input", "x"), port("output", "y", "1", "STRING")
    add(root, "scalar", PYTHON, *one_word, model=code("y = np.array(b'w', object)"))
    add(root, "nothing", PYTHON, BATCH, ports(), model=code("y = np.float32([])"))
    add(root, "first_row", PYTHON, BATCH, ports(), model=code("y = x[0]"))
    add(root, "wrapped", PYTHON, ports(), model=code("y = x[None]"))
    add(root, "from_row", BATCH, ports(), chain("first_row", "filled"))
    add(root, "from_wrapped", ports(), chain("wrapped", "double_it"))
    squares = port("input", "x"), port("output", "y", more="reshape { shape: [2, 2] }")
    add(root, "unreshaped", PYTHON, BATCH, *squares, model=code("y = x"))
    add(root, "column", PYTHON, BATCH, ports("1", more=SCALAR), model=code("y = x[:, None]"))
    add(root, "filled", PYTHON, ports(), model=code(FILL))
    add(root, "described", PYTHON, BATCH, *DESCRIBED, model=code("y = x"))
    add(root, "pipeline", BATCH, ports(), chain("double_it", "crops", "named"))
    add(root, "nested", BATCH, ports(), chain("pipeline", "double_it"))
    add(root, "mixed", BATCH, ports(), chain("double_it", "whole", "double_it"))
    add(root, "unbatched", ports(), chain("double_it", "whole"))
    add(
        root,
        "pinned",
        BATCH,
        ports(),
        steps(step("aged", writes="t", version=2), step("aged", "t")),
    )
    add(
        root,
        "regrouped",
        port("input", "x", "[2, 4]", more="reshape { shape: [4, 2] }"),
        sizes[1],
        chain("sizes"),
    )


# fmt: off
CASES = [
    ("double_it", "", ROWS, ROWS * 2),
    ("bare", "", ROWS, -ROWS),
    ("tuned", "", ROWS, ROWS),
    ("whole", "", ROWS[0], ROWS[0] * 3),
    ("flat", "", ROWS.reshape(2, 2, 2), ROWS.reshape(2, 2, 2) * 2),
    ("one", "", ROWS[:, :1], ROWS[:, :1] * 2),
    ("aged", "", ROWS, ROWS * 3),
    ("aged", "2", ROWS, ROWS * 2),
    ("ragged", "", ROWS[:1, :3], ROWS[:1, :3] + 1),
    ("shout", "", np.array([[b"ab"], ["é".encode()]], object), np.array([[b"AB"], ["é".encode()]], object)),
    ("crops", "", ROWS, ROWS.repeat(2, 0)),
    ("caller", "", ROWS, ROWS * 2 + 1),
    ("pipeline", "", ROWS, ROWS.repeat(2, 0) * 2),
    ("nested", "", ROWS, ROWS.repeat(2, 0) * 4),
    ("mixed", "", ROWS[:1], ROWS[:1] * 12),
    ("unbatched", "", ROWS[0], ROWS[0] * 6),
    ("pinned", "", ROWS, ROWS * 6),
    ("regrouped", "", ROWS, np.float32([4, 2])),
    ("words", "", ROWS, np.array([b"w", b"w"], object)),
    ("reader", "", ROWS, np.array([b"w", b"w"], object)),
    ("reader_in", "", ROWS, np.array([b"w", b"w"], object)),
    ("scalar", "", ROWS[0], np.array(b"w", object)),
    ("nothing", "", ROWS, np.float32([])),
    ("first_row", "", ROWS[:1], ROWS[0]),
    ("wrapped", "", ROWS[0], ROWS[:1]),
    ("from_row", "", ROWS[:1], ROWS[:1] + 1),
    ("from_wrapped", "", ROWS[0], ROWS[0] * 2),
    ("unreshaped", "", ROWS, ROWS),
    ("column", "", ROWS[:, :1], ROWS[:, :1]),
    ("filled", "", ROWS[0], ROWS[0] + 1),
    ("mixed", "", ROWS, BAD),
    ("double_it", "", ROWS[0], BAD),
    ("double_it", "", ROWS.astype("int32"), BAD),
    ("double_it", "", ROWS.repeat(5, 0), BAD),
    ("pipeline", "", ROWS.repeat(3, 0), BAD),
    ("aged", "1", ROWS, "NOT_FOUND"),
    ("nobody", "", ROWS, "NOT_FOUND"),
    ("broken", "", ROWS, "INTERNAL"),
]
# fmt: on


def outcome(call):
    """What a call returns, or else its status."""
    try:
        return call()
    except InferenceServerException as error:
        return error.status().removeprefix("StatusCode.")


def plain(answer):
    return answer if isinstance(answer, str) else (answer.dtype, answer.tolist())


def answers(served, protocol="grpc"):
    return [
        plain(outcome(lambda c=case: served.infer(c[2], protocol, model=c[0], model_version=c[1])))
        for case in CASES
    ]


EXPECTED = [plain(case[3]) for case in CASES]
