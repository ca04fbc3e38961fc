"""Fashion-MNIST as pixels with labels: bits a pixel, and whether samples look like their class.

python examples/benchmarks/fashion.py /usr/share/datasets/fashion-mnist
"""

import argparse
import gzip
import math
import time
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.neural_network import MLPClassifier

import triflow

CLASSES = "T-shirt,Trousers,Pullover,Dress,Coat,Sandal,Shirt,Trainer,Bag,Ankle boot".split(",")  # noqa: SIM905
SIDE, SHOWN = 28, 16


def read(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    """Read pictures and labels in MNIST's format, whose headers have 16 and 8 bytes."""
    pictures, labels = (
        np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header).copy()
        for name, header in (
            (f"{part}-images-idx3-ubyte.gz", 16),
            (f"{part}-labels-idx1-ubyte.gz", 8),
        )
    )
    return pictures.reshape(-1, SIDE, SIDE), labels


def draw(samples: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    axes.imshow(samples[:SHOWN].transpose(1, 2, 0, 3).reshape(len(CLASSES) * SIDE, -1), cmap="gray")
    axes.set(xticks=[], yticks=SIDE * (np.arange(len(CLASSES)) + 0.5), yticklabels=CLASSES)
    figure.savefig(path, dpi=100, bbox_inches="tight")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, help="a budget in place of triflow's own")
    parser.add_argument("--draws", type=int, default=200, help="for each class")
    parser.add_argument("--figure", type=Path, default=Path("fashion.png"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    (pictures, labels), (test, test_labels) = (
        read(options.data, part) for part in ("train", "t10k")
    )

    start = time.process_time()
    model = triflow.fit_multiscale(
        pictures, "pixels", context=labels, steps=options.steps, progress=False
    )
    fitted = time.process_time()
    with torch.no_grad():
        bits = -model.log_prob(test, test_labels).mean() / SIDE**2 / math.log(2)
    scored, asked = time.process_time(), np.arange(len(CLASSES))
    samples = model.sample(options.draws, context=asked, generator=torch.Generator()).numpy()
    each = 1000 * (time.process_time() - scored) / (options.draws * len(asked))
    print(f"{bits:.3f} bits a pixel on the test pictures, after {fitted - start:.0f} CPU s")
    print(f"ms a picture: {1000 * (scored - fitted) / len(test):.1f} to score, {each:.1f} to draw")
    draw(samples, options.figure)

    judge = MLPClassifier((128,), early_stopping=True, random_state=0)
    judge.fit(pictures.reshape(len(pictures), -1) / 255, labels)
    sets = {
        "test pictures": (test, test_labels),
        "samples": (samples, np.tile(asked, options.draws)),
    }
    for name, (x, y) in sets.items():
        share = judge.score(x.reshape(len(y), -1) / 255, y)
        print(f"A classifier names the class of {share:.0%} of the {name}")


if __name__ == "__main__":
    main()
