"""`cross_entropy`, against the reference and PyTorch."""

import numpy as np
import pytest
from agreement import assert_agrees, values_and_gradients
from reference import assert_close
from samples import classes_for, every_loss_option, noise, probabilities

import jnorm


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((5, 50257), "bfloat16", {}),
        ((199,), "float32", {"label_smoothing": 1.0, "ignore_index": None}),
        ((3, 7, 199), "float16", {"reduction": "none", "z_loss": 1e-2, "return_aux": True}),
        ((1031, 1), "float32", {"reduction": "sum", "weights": np.array(2, np.float32)}),
        ((37, 10), "float32", {"ignore_index": 0, "class_weights": abs(noise(10))}),
        ((4, 21, 20, 23), "float32", {"axis": 1, "ignore_index": 255, "return_aux": True}),
    ],
)
def test_integer_labels(shape, dtype, options, implementation):
    tokens = list(shape)
    classes = tokens.pop(options.get("axis", -1))
    assert_agrees(
        "cross_entropy",
        logits=noise(*shape, dtype=dtype, spread=4),
        labels=classes_for(tokens, classes, options.get("ignore_index", -100) or 0),
        **options,
        implementation=implementation,
    )


@pytest.mark.parametrize(
    "labels",
    [classes_for((3, 7), 70), probabilities(3, 7, 70)],
    ids=["classes", "probabilities"],
)
def test_every_option_at_once(labels, implementation):
    assert_agrees(
        "cross_entropy",
        logits=noise(3, 7, 70, spread=4),
        labels=labels,
        **every_loss_option((3, 7), 70),
        implementation=implementation,
    )


def test_probabilities_need_not_sum_to_one(implementation):
    assert_agrees(
        "cross_entropy",
        logits=noise(3, 19, 7, dtype="bfloat16"),
        labels=abs(noise(3, 19, 7, dtype="float16", seed=1)),
        axis=1,
        reduction="none",
        implementation=implementation,
    )


def test_float64(implementation, x64):
    assert_agrees(
        "cross_entropy",
        logits=noise(7, 199, dtype="float64", spread=9),
        labels=classes_for(7, 199).astype(np.int64),
        label_smoothing=0.1,
        softcap=20,
        implementation=implementation,
    )


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint32"])
def test_narrow_and_unsigned_labels(dtype):
    """As uint8, 156 has the bits of the default `ignore_index`."""
    labels = np.array([0, 127, 100 if dtype == "int8" else 156], dtype)
    assert_agrees("cross_entropy", logits=noise(3, 300), labels=labels, reduction="none")


def test_the_first_of_tied_classes_is_predicted(implementation):
    logits = np.zeros((2, 199), np.float32)
    logits[1, [70, 71, 198]] = 1
    _, aux = jnorm.cross_entropy(logits, [0, 0], return_aux=True, implementation=implementation)
    assert aux.predicted.tolist() == [0, 70]
    assert_close(aux.logsumexp, np.log([199, 196 + 3 * np.e]))


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (classes_for((4, 6), 11), {"reduction": "mean", "label_smoothing": 0.2}),
        (classes_for((4, 6), 11, 3), {"reduction": "none", "ignore_index": 3}),
        (probabilities(4, 11, 6, axis=1), {"reduction": "mean", "label_smoothing": 0.2}),
    ],
)
def test_it_agrees_with_pytorch(labels, options, implementation):
    torch = pytest.importorskip("torch")
    logits, class_weights = noise(4, 11, 6, spread=3), abs(noise(11))
    tensor = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    target = torch.tensor(labels, dtype=torch.int64 if labels.ndim == 2 else torch.float64)
    want = torch.nn.functional.cross_entropy(
        tensor, target, torch.tensor(class_weights, dtype=torch.float64), **options
    )
    want.sum().backward()
    (loss,), gradients = values_and_gradients(
        "cross_entropy",
        [1],
        logits=logits,
        labels=labels,
        axis=1,
        class_weights=class_weights,
        **options,
        implementation=implementation,
    )
    assert_close(loss, want.detach().numpy())
    assert_close(gradients["logits"], tensor.grad.numpy())
