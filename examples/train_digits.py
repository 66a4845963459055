"""Trains a small convolutional network on scikit-learn's handwritten digits, with jnorm's layers.

pip install ".[digits]"
python examples/train_digits.py [--norm group]
"""

import argparse

import jax
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jnorm
import jnorm.nnx  # Ahead of flax.nnx, since it says what to install if that cannot be imported.

# isort: split
from flax import nnx

BRIGHTEST = 16
BATCH_SIZE = 64


class Classifier(nnx.Module):
    """Takes raw `[batch, 8, 8, 1]` images. `mean` and `std` are those of pixels in 0 to 1."""

    def __init__(self, norm: str, mean: float, std: float, rngs: nnx.Rngs) -> None:
        def norm_layer(channels: int) -> nnx.Module:
            if norm == "group":
                return jnorm.nnx.GroupNorm(channels, num_groups=4, rngs=rngs)
            return jnorm.nnx.BatchNorm(channels, momentum=0.9, rngs=rngs)

        self.mean, self.std = mean, std
        self.features = nnx.Sequential(
            nnx.Conv(1, 16, (3, 3), use_bias=False, rngs=rngs),
            norm_layer(16),
            nnx.relu,
            nnx.Conv(16, 32, (3, 3), strides=2, use_bias=False, rngs=rngs),
            norm_layer(32),
            nnx.relu,
        )
        self.head = nnx.Linear(4 * 4 * 32, 10, rngs=rngs)

    def __call__(self, images: Array) -> Array:
        x = self.features(jnorm.normalize(images, self.mean, self.std, max_value=BRIGHTEST))
        return self.head(x.reshape(len(x), -1))


@nnx.jit
def train_step(model: Classifier, optimizer: nnx.Optimizer, images: Array, labels: Array) -> Array:
    def loss_of(model: Classifier) -> Array:
        return jnorm.cross_entropy(model(images), labels, label_smoothing=0.05)

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


@nnx.jit
def predict(model: Classifier, images: Array) -> Array:
    return model(images).argmax(-1)


def train(norm: str, epochs: int, seed: int) -> float:
    """Trains on three quarters of the digits, and returns the accuracy on the rest."""
    digits = load_digits()
    images, held_images, labels, held_labels = train_test_split(
        digits.images[..., None].astype(np.uint8),
        digits.target,
        stratify=digits.target,
        random_state=seed,
    )
    mean, std = float(images.mean()) / BRIGHTEST, float(images.std()) / BRIGHTEST
    model, steps = Classifier(norm, mean, std, nnx.Rngs(seed)), len(images) // BATCH_SIZE
    schedule = optax.cosine_decay_schedule(5e-3, epochs * steps)
    optimizer = nnx.Optimizer(model, optax.adamw(schedule), wrt=nnx.Param)
    rng = np.random.default_rng(seed)
    for epoch in range(1, epochs + 1):
        batches = rng.choice(len(images), (steps, BATCH_SIZE), replace=False)
        losses = [train_step(model, optimizer, images[batch], labels[batch]) for batch in batches]
        print(f"epoch {epoch}: training loss {np.mean(jax.device_get(losses)):.3f}")
    model.eval()
    is_right = np.asarray(predict(model, held_images)) == held_labels
    print(f"held-out accuracy: {is_right.mean():.1%} ({is_right.sum()} of {is_right.size} images)")
    return float(is_right.mean())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--norm", choices=["batch", "group"], default="batch")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.epochs < 1 or not 0 <= args.seed < 2**32:
        parser.error("--epochs must be at least 1, and --seed from 0 to 2**32 - 1")
    train(args.norm, args.epochs, args.seed)


if __name__ == "__main__":
    main()
