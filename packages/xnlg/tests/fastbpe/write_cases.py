"""Write random BPE codes, and the reference output of fastBPE for them: tox run -e fastbpe."""

import json
import random
from pathlib import Path

import fastBPE

DIRECTORY = Path(__file__).parent
LETTERS = "aabbcé中,"


def main():
    rng = random.Random(0)
    pieces = sorted([*set(LETTERS), *(letter + "</w>" for letter in set(LETTERS))])
    codes = {}
    while len(codes) < 120:
        left = rng.choice(pieces)
        right = rng.choice(pieces)
        if not left.endswith("</w>") and len((left + right).removesuffix("</w>")) <= 4:
            codes[left, right] = None
            pieces.append(left + right)
    lines = [f"{left} {right} {500 - index}\n" for index, (left, right) in enumerate(codes)]
    (DIRECTORY / "codes").write_text("".join(lines), encoding="utf-8")
    words = ["".join(rng.choices(LETTERS, k=rng.randint(1, 9))) for _ in range(600)]
    texts = [" ".join(words[index : index + 20]) for index in range(0, len(words), 20)]
    cases = dict(zip(texts, fastBPE.fastBPE(str(DIRECTORY / "codes")).apply(texts), strict=True))
    (DIRECTORY / "cases.json").write_text(json.dumps(cases, ensure_ascii=False, indent=0), "utf-8")


if __name__ == "__main__":
    main()
