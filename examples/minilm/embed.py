"""Compares sentences with the first one, through an unmodified Triton client.

batchyard serve examples/minilm
pip install "tokenizers>=1"
python examples/minilm/embed.py "A cat sleeps" "A kitten naps" "Rates rose again"
"""

import argparse

import numpy as np
import numpy.typing as npt
import tritonclient.grpc as triton
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer


def embed(client: triton.InferenceServerClient, ids: list[int]) -> npt.NDArray[np.float32]:
    tensors = {"input_ids": ids, "attention_mask": [1] * len(ids), "token_type_ids": [0] * len(ids)}
    inputs = [
        triton.InferInput(name, [1, len(ids)], "INT64").set_data_from_numpy(np.int64([values]))
        for name, values in tensors.items()
    ]
    mean = client.infer("encoder", inputs).as_numpy("last_hidden_state")[0].mean(axis=0)
    return mean / np.linalg.norm(mean)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("sentences", nargs="+")
    parser.add_argument("--url", default="127.0.0.1:8001")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.padding = None  # the server pads, and only as far as it has to
    encode = tokenizer.compile().encode
    client = triton.InferenceServerClient(arguments.url)
    vectors = [embed(client, encode(text).ids) for text in arguments.sentences]
    for text, vector in zip(arguments.sentences, vectors, strict=True):
        print(f"{vector @ vectors[0]:5.2f}  {text}")


if __name__ == "__main__":
    main()
