"""Similarity of meaning by embeddings, from a provider or a small model on the CPU."""

import importlib.util
import threading
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from evalpipe.core.errors import UsageError
from evalpipe.core.evaluator import Evaluator
from evalpipe.core.fields import Field
from evalpipe.core.values import as_text
from evalpipe.evaluators.registry import Family
from evalpipe.evaluators.text.words import references
from evalpipe.llm.model import Model

family = Family("embeddings")

LOCAL_MODEL = "Xenova/all-MiniLM-L6-v2"
_MOST_TOKENS = 256
_AT_ONCE = 32
_loading = threading.Lock()


def _texts(output: list[str], expected: list[Any]) -> list[str]:
    wanted = (as_text(item) for cell in expected for item in references(cell))
    return [text for text in dict.fromkeys([*output, *wanted]) if text.strip()]


def _cosines(output: list[str], expected: list[Any], vectors: Any) -> list[float | None]:
    unit = np.array(vectors, np.float64, ndmin=2)
    unit /= np.maximum(np.linalg.norm(unit, axis=1, keepdims=True), 1e-300)
    by_text = dict(zip(_texts(output, expected), unit, strict=False))

    def cosine(text: str, other: Any) -> float:
        if text not in by_text:
            return 0.0
        return float(np.clip(by_text[text] @ by_text[as_text(other)], 0, 1))

    return [
        max((cosine(text, item) for item in references(cell)), default=None)
        for text, cell in zip(output, expected, strict=True)
    ]


@dataclass(frozen=True)
class _ThroughProvider:
    """A similarity metric whose embeddings come from a provider."""

    model: Model

    async def __call__(self, output: list[str], expected: list[Any]) -> list[float | None]:
        texts = _texts(output, expected)
        return _cosines(output, expected, await self.model.aembed(texts) if texts else [])


@cache
def _local_model() -> tuple[Any, Any]:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    onnxruntime.disable_telemetry_events()
    tokenizer = Tokenizer.from_file(hf_hub_download(LOCAL_MODEL, "tokenizer.json"))
    tokenizer.enable_truncation(_MOST_TOKENS)
    tokenizer.enable_padding()
    weights = hf_hub_download(LOCAL_MODEL, "onnx/model.onnx")
    return tokenizer, onnxruntime.InferenceSession(weights, providers=["CPUExecutionProvider"])


def _locally(output: list[str], expected: list[Any]) -> list[float | None]:
    texts = _texts(output, expected)
    vectors = []
    with _loading:  # the model uses every core by itself
        tokenizer, session = _local_model()
        for start in range(0, len(texts), _AT_ONCE):
            encoded = tokenizer.encode_batch(texts[start : start + _AT_ONCE])
            ids = np.array([text.ids for text in encoded])
            mask = np.array([text.attention_mask for text in encoded])
            given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
            vectors += list((session.run(None, given)[0] * mask[..., None]).sum(axis=1))
    return _cosines(output, expected, vectors)


@family.factory
def embedding_similarity(*, model: Any = "local") -> Evaluator:
    """The cosine of the output's embedding with the best reference's, from 0 to 1.

    `model` is a provider's embedding model, or `local`: all-MiniLM-L6-v2 on the CPU, which needs
    the extra `local` and reads the first 256 tokens of English. Embeddings can miss a negation.
    """
    fn: Any = _locally
    models: tuple[Model, ...] = ()
    if model != "local":
        models = (model if isinstance(model, Model) else Model(model),)
        fn = _ThroughProvider(models[0])
    elif not importlib.util.find_spec("onnxruntime"):
        raise UsageError(
            "needs the param `model`, such as openai/text-embedding-3-small, or evalpipe installed "
            "with the extra `local`."
        )
    fields = (Field("output", str), Field("expected"))
    return Evaluator(fn, "", fields, "batch", bounds=(0, 1), scores=(), models=models)
