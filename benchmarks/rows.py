"""Distinct synthetic question-answer rows."""

import json
import random
from pathlib import Path


def write_rows(path: Path, count: int, seed: int = 0) -> Path:
    """A third of the outputs are the reference. The others have a fifth or half of it replaced."""
    rng = random.Random(seed)
    words = ["".join(rng.choices("etaoinshrdlucmfw", k=rng.randint(2, 9))) for _ in range(5000)]
    with path.open("w") as file:
        for index in range(count):
            expected = rng.choices(words, k=rng.randint(8, 40))
            kept = rng.choice([1.0, 0.8, 0.5])
            output = [word if rng.random() < kept else rng.choice(words) for word in expected]
            question = f"Question {index}: {' '.join(rng.choices(words, k=10))}?"
            row = {"input": question, "output": " ".join(output), "expected": " ".join(expected)}
            file.write(json.dumps(row) + "\n")
    return path


def write_chinese_rows(path: Path, count: int, seed: int = 0) -> Path:
    """Texts of 100 characters, with a comma in about every twelve and a digit in every fifty."""
    rng = random.Random(seed)
    characters = [chr(0x4E00 + n) for n in range(900)] + ["，"] * 80 + list("0123456789") * 2
    with path.open("w", encoding="utf-8") as file:
        for index in range(count):
            expected, kept = rng.choices(characters, k=100), rng.choice([1.0, 0.8, 0.5])
            output = [each if rng.random() < kept else rng.choice(characters) for each in expected]
            row = {
                "input": f"问题{index}",
                "output": "".join(output),
                "expected": "".join(expected),
            }
            file.write(json.dumps(row, ensure_ascii=False) + "\n")
    return path
