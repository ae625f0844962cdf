"""Turns texts into token ids, padded to the longest text of their request."""

import numpy as np
import triton_python_backend_utils as pb_utils
from tokenizers import Tokenizer


class TritonPythonModel:
    def initialize(self, args):
        tokenizer = Tokenizer.from_file(f"{args['model_repository']}/tokenizer.json")
        tokenizer.padding = None  # the file pads every text to 128 tokens, where it also cuts them
        self.encode = tokenizer.compile().encode

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        texts = pb_utils.get_input_tensor_by_name(request, "text").as_numpy()
        rows = [self.encode(text.decode(errors="replace")).ids for text in texts]
        ids, mask, types = np.zeros((3, len(rows), max(map(len, rows))), np.int64)
        for index, row in enumerate(rows):
            ids[index, : len(row)], mask[index, : len(row)] = row, 1
        outputs = {"ids": ids, "mask": mask, "types": types}
        return pb_utils.InferenceResponse([pb_utils.Tensor(*each) for each in outputs.items()])
