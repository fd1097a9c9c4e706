"""python examples/mnist/classify.py WEIGHTS IMAGE...: prints the digit in each image."""

from pathlib import Path

import numpy as np
import torch
from job import Net
from mnist_files import normalised
from PIL import Image, ImageOps

import hogwild


def load(weights: Path) -> torch.nn.Module:
    state = torch.load(weights)
    members = {key.split(".")[1] for key in state if key.startswith("members.")}
    model = hogwild.Ensemble(Net() for _ in members) if members else Net()
    model.load_state_dict(state)
    return model.eval()


def read_image(path: Path) -> np.ndarray:
    """As MNIST's are: 28 by 28 pixels, light on dark."""
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    pixels = np.asarray(on_white.convert("L").resize((28, 28)))
    return 255 - pixels if np.median(pixels) > 127 else pixels


def main(weights: Path, images: list[Path], /) -> None:
    """Classify IMAGES with a run's model.pt or best.pt."""
    try:
        model = load(weights)
        for path in images:
            with torch.no_grad():
                chance, digit = model(normalised(read_image(path)[None])).softmax(1)[0].max(0)
            print(f"{path}: {digit} ({chance:.0%})")
    except OSError as error:
        raise SystemExit(error) from None


if __name__ == "__main__":
    import tyro

    tyro.cli(main)
