"""Search a store by meaning, with a small model that runs on your own machine.

    pip install '.[vectors]' onnxruntime 'tokenizers>=1' huggingface_hub
    python examples/search_by_meaning.py ["your own question" ...]

The first run downloads the ONNX build of sentence-transformers/all-MiniLM-L6-v2 from Hugging Face.
"""

import sys
import tempfile

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from pydantic import BaseModel
from tokenizers import Padding, Tokenizer, Truncation

from perdure.store import Batch, Embeddings, Store

MODEL = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256


class Note(BaseModel):
    text: str
    topic: str


NOTES = {
    "allergy": Note(text="Is severely allergic to peanuts and shellfish.", topic="health"),
    "knee": Note(text="Had knee surgery in March and avoids stairs.", topic="health"),
    "seat": Note(text="Prefers an aisle seat near the front of the plane.", topic="travel"),
    "hotel": Note(text="Likes quiet hotels with a lift and late checkout.", topic="travel"),
    "refund": Note(text="Was charged twice for order A1 and wants a refund.", topic="billing"),
    "card": Note(text="The Visa on file expires at the end of June.", topic="billing"),
    "dog": Note(text="Has a labrador called Biscuit.", topic="home"),
    "contact": Note(text="Never answers the phone, so send an email.", topic="home"),
}
QUESTIONS = [
    "What food should we avoid serving?",
    "Do we owe them money?",
    "Any pets?",
    "How do I get in touch?",
    "Booking a flight",
]


class MiniLM:
    def __init__(self) -> None:
        tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        tokenizer.padding, tokenizer.truncation = Padding(), Truncation(max_length=MAX_TOKENS)
        self._tokenizer = tokenizer.compile()
        self._session = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))

    def __call__(self, texts: list[str]) -> np.ndarray:
        encodings = self._tokenizer.encode_batch(texts)
        ids = np.array([encoding.ids for encoding in encodings], dtype=np.int64)
        mask = np.array([encoding.attention_mask for encoding in encodings], dtype=np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        tokens = self._session.run(None, inputs)[0]
        # A text's vector is the mean of its tokens' vectors, leaving out the padding.
        return tokens.mean(axis=1, where=mask[:, :, None] == 1)


def main(questions: list[str]) -> None:
    embeddings = Embeddings(MiniLM(), fields=["text"], model=MODEL)
    with tempfile.TemporaryDirectory() as workspace, Store(workspace, types=[Note], embeddings=embeddings) as store:
        batch = Batch()
        for key, note in NOTES.items():
            batch.put(("customers", "c-17"), key, note)
        store.apply(batch)

        def show(question: str, **where: str) -> None:
            print(question, where or "")
            for item in store.search(("customers",), query=question, where=where, limit=2):
                print(f"  {item.score:.2f}  {item.value.text}")

        for question in questions or QUESTIONS:
            show(question)
        if not questions:
            show("Trouble walking", topic="travel")


if __name__ == "__main__":
    main(sys.argv[1:])
