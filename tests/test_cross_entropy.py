"""`cross_entropy`, against the reference and PyTorch."""

import jax
import numpy as np
import pytest
from agreement import assert_agrees, values_and_gradients
from reference import assert_close
from samples import classes_for, every_loss_option, mask_that_keeps, noise, probabilities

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


@pytest.mark.parametrize(
    ("labels", "implementation"),
    [(classes_for((3, 7), 70), "kernel"), (probabilities(3, 7, 70), "xla")],
    ids=["classes", "probabilities"],
)
def test_removed_classes_are_never_read(labels, implementation):
    where = mask_that_keeps(labels, 70)
    assert_agrees(
        "cross_entropy",
        logits=np.where(where, noise(3, 7, 70, spread=4), np.nan),
        labels=labels if labels.ndim == 2 else np.where(where, labels, np.nan),
        where=where,
        **every_loss_option((3, 7), 70),
        implementation=implementation,
    )


@pytest.mark.parametrize("shape", [(5, 1), (4,)], ids=["over classes", "over tokens"])
def test_a_mask_that_broadcasts(shape):
    where = (np.arange(shape[0]) != 1).reshape(shape)
    labels = np.array([0, 2, 3, -100])
    arguments = {"logits": noise(5, 4), "labels": labels, "axis": 0, "label_smoothing": 0.2}
    assert_agrees("cross_entropy", **arguments, where=where)


def test_where_agrees_with_optax():
    optax = pytest.importorskip("optax")
    logits, soft, hard = noise(4, 9), probabilities(4, 9), np.array([0, 3, 4, 8])
    where = mask_that_keeps(hard, 9)
    for theirs, labels in [
        (optax.softmax_cross_entropy, soft),
        (optax.softmax_cross_entropy_with_integer_labels, hard),
    ]:
        got = jnorm.cross_entropy(logits, labels, where=where, reduction="none")
        assert_close(got, jax.jit(theirs)(logits, labels, where=where))


def test_an_integer_label_on_a_removed_class_has_an_infinite_loss():
    assert jnorm.cross_entropy([1.0, 2.0, 3.0], 2, where=[True, True, False]) == np.inf


@pytest.mark.parametrize(
    ("softcap", "implementation"), [(1e-40, "xla"), (1e36, "xla"), (8e37, "kernel")]
)
def test_extreme_soft_caps(softcap, implementation):
    """Dividing these logits by a huge cap gives numbers that XLA flushes to 0."""
    logits = noise(4, 9, spread=0.05)
    logits[0, 0] = 0
    arguments = {"logits": logits, "labels": classes_for(4, 9), "softcap": softcap}
    assert_agrees("cross_entropy", **arguments, implementation=implementation)


def test_a_new_soft_cap_compiles_nothing(caplog):
    logits, labels = noise(3, 13, spread=4), np.arange(3)
    with jax.log_compiles():
        first = jnorm.cross_entropy(logits, labels, softcap=2.0)
        assert caplog.records
        caplog.clear()
        second = jnorm.cross_entropy(logits, labels, softcap=3.0)
    assert not caplog.records
    assert first != second


def both_losses(logits, labels, **options):
    """The linear loss gets the logits from its bias, which lets them be infinite."""
    hidden, kernel = np.zeros((len(labels), 1), "f"), np.zeros((1, len(logits)), "f")
    yield jnorm.cross_entropy(np.tile(logits, (len(labels), 1)), labels, **options)
    yield jnorm.linear_cross_entropy(hidden, kernel, labels, bias=logits, chunk_size=64, **options)


@pytest.mark.parametrize(
    ("logits", "labels", "options", "want"),
    [
        ([-np.inf, 0], [0], {"label_smoothing": 1.0}, np.inf),
        ([-np.inf, 0, 0], [0, 1], {"class_weights": [0, 1, 1]}, np.log(2)),
        ([1e30, 1e30], [0], {"z_loss": np.zeros(1)}, np.log(2)),
        ([1e30, 1e30], [0], {"z_loss": 1e-30}, 1e30),
        ([1e37, 0], [1] * 200, {"weights": 1e3}, 1e37),
        ([1, 0], [0, 1], {"weights": [-1, 1]}, np.nan),
        ([1, 0], [0, 1], {"class_weights": [-1, 1]}, np.nan),
        ([1, 0], [0, 0], {"class_weights": [0, 1], "label_smoothing": 0.5}, 0),
    ],
    ids=[
        "all smoothing",
        "a class of weight 0",
        "a traced z_loss of 0",
        "a tiny z_loss",
        "a sum out of range",
        "weights that cancel",
        "class weights that cancel",
        "nothing counted",
    ],
)
def test_mean_losses_at_the_edge(logits, labels, options, want):
    """A `want` of NaN stands for any value that is not finite."""
    for loss in both_losses(np.array(logits, np.float32), labels, **options):
        if np.isnan(want):
            assert not np.isfinite(loss)
        else:
            assert_close(loss, want)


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


def test_a_label_in_every_position(implementation):
    """A kernel takes another path for the piece of a long row that holds the label."""
    logits, labels = noise(599, 599, spread=4), np.arange(599, dtype=np.int32)
    assert_agrees(
        "cross_entropy",
        logits=logits,
        labels=labels,
        reduction="none",
        implementation=implementation,
    )


@pytest.mark.parametrize(
    ("dtype", "label"), [("int64", 2**32 + 1), ("uint32", 2**32 - 1), ("int32", 2**31 - 1)]
)
def test_a_huge_traced_label_does_not_wrap_around(dtype, label, implementation, x64):
    loss = jax.jit(
        lambda *args: jnorm.cross_entropy(*args, reduction="none", implementation=implementation)
    )
    assert np.isnan(loss(noise(2, 599), np.array([1, label], dtype))).tolist() == [False, True]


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
