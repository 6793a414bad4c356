"""The closed-form head, on synthetic features."""

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.linear_model import Ridge as ReferenceRidge
from torch.nn import functional as F

from atprompt import ridge
from atprompt.errors import UserError
from atprompt.ridge import groups as grouping
from atprompt.ridge import regression, unknown
from atprompt.ridge.head import PRIOR_SHARPNESS, join
from atprompt.ridge.solver import Dual, Primal


class Task:
    """Gaussian classes about a common offset, seen by a tower with two pooled states and a tower with none."""

    WIDTHS = (48, 24, 16, 32)

    def __init__(self, classes=5, noise=2.0, seed=0):
        self.generator = torch.Generator().manual_seed(seed)
        self.noise = noise
        self.centres = self.normal(classes, sum(self.WIDTHS)) + 2 * self.normal(sum(self.WIDTHS))

    def normal(self, *shape):
        return torch.randn(*shape, generator=self.generator)

    def draw(self, counts):
        """Features, labels and a helpful prior, for so many images of each class."""
        labels = torch.arange(len(self.centres)).repeat_interleave(torch.tensor(counts))
        values = self.centres[labels] + self.noise * self.normal(len(labels), sum(self.WIDTHS))
        *first, second = values.split(self.WIDTHS, dim=1)
        prior = 6 * F.one_hot(labels, len(self.centres)) + 3 * self.normal(len(labels), len(self.centres))
        return [first, [second]], labels, prior


def rows_of(features, rows):
    return [[part[rows] for part in tower] for tower in features]


def concatenated(*sets):
    return [[torch.cat(parts) for parts in zip(*towers)] for towers in zip(*sets)]


def accuracy(head, features, labels, prior=None):
    return float((head(features, prior).argmax(dim=1) == labels).float().mean())


def reference(inputs, targets, weights, strength):
    model = ReferenceRidge(strength, fit_intercept=False)
    model.fit(inputs.double().numpy(), targets.double().numpy(), weights.double().numpy())
    return torch.from_numpy(model.coef_.T).float()


@pytest.mark.parametrize("form", [Dual, Primal])
@pytest.mark.parametrize(("count", "width"), [(12, 30), (40, 7)])
def test_both_forms_agree_with_scikit_learn_and_with_refits(form, count, width):
    torch.manual_seed(0)
    inputs, targets = torch.randn(count, width) / width**0.5, torch.randn(count, 3)
    weights, groups = torch.rand(count) + 0.1, torch.randint(count // 2, (count,))
    solved = form(inputs, targets.__getitem__, weights, 0.05)
    torch.testing.assert_close(solved.coefficients, reference(inputs, targets, weights, 0.05), atol=1e-3, rtol=0)

    residuals = solved.left_out_residuals(torch.arange(count), groups)
    for group in groups.unique():
        out = groups == group
        refit = reference(inputs[~out], targets[~out], weights[~out], 0.05)
        torch.testing.assert_close(residuals[out], targets[out] - inputs[out] @ refit, atol=1e-3, rtol=0)


@pytest.mark.parametrize("counts", [[2, 3, 4, 6, 9], [20, 30, 40, 60, 150]], ids=["dual", "primal"])
def test_logits_and_cross_validation_are_those_of_plain_refits(counts):
    task = Task(noise=3)
    features, labels, prior = task.draw(counts)
    groups = torch.arange(len(labels))
    groups[[-1, -2]] = 0  # a group across two classes
    result = ridge.fit(features, labels, prior, groups=groups)
    assert result.share > 0
    inputs = join(features, result.head.mean, result.head.scale)
    base = result.share * (PRIOR_SHARPNESS * prior).softmax(dim=1)
    weights = 1 / groups.bincount()[groups]

    def logits(train):
        fitted = reference(inputs[train], (F.one_hot(labels) - base)[train], weights[train], result.strength)
        sizes = labels[train].bincount(weights[train]).clamp(min=1)
        return result.temperature * (inputs @ fitted + base) * (1 + 4 / sizes) / (1 + 4 / counts[2])

    torch.testing.assert_close(result.head(features, prior), logits(groups >= 0), atol=5e-3, rtol=0)
    validation = result.cross_validation
    assert validation.rows.tolist() == list(range(len(labels)))
    for row in [0, 1, 7, len(labels) - 1]:
        expected = logits(groups != groups[row])[row].softmax(dim=0)
        torch.testing.assert_close(validation.probabilities[row], expected[validation.classes[row]], atol=1e-3, rtol=0)
        assert abs(validation.label_probabilities[row] - expected[labels[row]]) < 1e-3


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    counts=st.lists(st.integers(1, 6), min_size=1, max_size=7),
    noise=st.sampled_from([0, 1e-6, 1, 100]),
    size=st.sampled_from([0, 1e-4, 1, 1e4]),
    towers=st.sampled_from([slice(0, 1), slice(1, 2), slice(0, 2)]),
    with_prior=st.booleans(),
    pile_size=st.integers(0, 3),
)
def test_any_small_task_gives_a_sound_head(counts, noise, size, towers, with_prior, pile_size):
    task = Task(len(counts), noise)
    features, labels, prior = task.draw(counts)
    pile, _, pile_prior = task.draw(pile_size)
    features, pile = ([[size * part for part in tower] for tower in given[towers]] for given in (features, pile))
    prior, pile_prior = (prior, pile_prior) if with_prior else (None, None)
    result = ridge.fit(features, labels, prior, pile=pile, pile_prior=pile_prior)

    logits = result.head(features, prior)
    assert logits.shape == (len(labels), len(counts))
    assert logits.isfinite().all()
    if size and noise <= 1:
        assert with_prior or logits.argmax(dim=1).equal(labels)
        assert not result.head.unknown(features).any()
    validation = result.cross_validation
    assert validation.probabilities.isfinite().all()
    assert all(counts[label] > 1 for label in validation.labels)
    assert (validation.accuracy() is None) == (not len(validation.rows))


def test_a_prior_is_used_as_far_as_it_helps():
    task = Task(10, noise=3)
    features, labels, prior = task.draw(1)
    test, test_labels, test_prior = task.draw(40)
    alone = accuracy(ridge.fit(features, labels).head, test, test_labels)
    helped = ridge.fit(features, labels, prior)
    assert helped.cross_validation.accuracy() is None
    assert accuracy(helped.head, test, test_labels, test_prior) > alone + 0.1
    misled = ridge.fit(features, labels, prior.roll(1, dims=1)).head
    assert accuracy(misled, test, test_labels, test_prior.roll(1, dims=1)) > alone - 0.02


def test_a_prior_may_be_a_function_and_is_never_asked_for_every_row(monkeypatch):
    monkeypatch.setattr(regression, "SAMPLE", 256)
    features, labels, prior = Task(noise=4).draw(300)
    asked = []

    def rows_of_prior(rows):
        asked.append(len(rows))
        return prior[rows]

    from_function = ridge.fit(features, labels, rows_of_prior).head
    assert max(asked) < len(labels)
    assert from_function(features, prior).equal(ridge.fit(features, labels, prior).head(features, prior))


def test_small_classes_are_not_drowned():
    task = Task(4, noise=1.5)
    features, labels, _ = task.draw([1, 2, 30, 30])
    test, test_labels, _ = task.draw([100, 100, 0, 0])
    assert accuracy(ridge.fit(features, labels).head, test, test_labels) > 0.85


def test_probabilities_are_calibrated_and_the_interval_holds():
    task = Task(noise=5)
    result = ridge.fit(*task.draw(80))
    test, labels, prior = task.draw(600)
    confidence = result.head(test, prior).softmax(dim=1).amax(dim=1)
    measured = accuracy(result.head, test, labels, prior)
    assert float(confidence.mean()) == pytest.approx(measured, abs=0.03)
    estimate = result.cross_validation.accuracy()
    assert estimate.low < measured < estimate.high


def test_the_interval_holds_the_true_accuracy_as_often_as_it_says():
    task = Task(classes=4, noise=4)
    test = task.draw(500)
    held = 0
    for _ in range(100):
        result = ridge.fit(*task.draw(8)[:2])
        estimate = result.cross_validation.accuracy()
        held += estimate.low <= accuracy(result.head, *test) <= estimate.high
    assert held >= 93


@pytest.mark.parametrize(("right", "count"), [(0, 4), (5, 8), (150, 160), (30, 30)])
def test_the_interval_is_wilsons_and_copies_do_not_narrow_it(right, count):
    correct = torch.arange(count) < right
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    estimate = ridge.estimate(correct.repeat(3), groups=7 * torch.arange(count).repeat(3))
    assert (estimate.low, estimate.high) == pytest.approx(expected)
    assert (estimate.accuracy, estimate.count) == (pytest.approx(right / count), count)


@pytest.mark.parametrize("leaf", [2048, 128], ids=["all pairs", "trees"])
def test_near_copies_cannot_raise_the_estimate(leaf, monkeypatch):
    monkeypatch.setattr(grouping, "LEAF", leaf)
    task = Task(noise=3)
    features, labels, _ = task.draw(20)
    labels = labels[torch.randperm(100, generator=task.generator)]  # nothing to learn
    copies = [[[part + 0.1 * task.normal(*part.shape) for part in tower] for tower in features] for _ in range(3)]
    estimate = ridge.fit(concatenated(*copies), labels.repeat(3)).cross_validation.accuracy()
    assert estimate.count == 100
    assert estimate.low < 0.2 < estimate.high


def test_a_chain_of_frames_is_left_out_whole_but_weighs_as_its_views():
    angles = torch.cat([torch.linspace(0, 1.5, 100), torch.tensor([3.0, 4.0])])
    units = torch.stack([angles.cos(), angles.sin()], dim=1)
    groups, weights = grouping.merge_near_copies(units, (angles > 2).long(), torch.arange(102))
    assert groups.bincount().tolist() == [100, 1, 1]
    assert 2 < weights[:100].sum() < 10


def test_exact_copies_change_nothing():
    features, labels, prior = Task().draw(4)
    rows = torch.tensor([*range(20), *[3] * 30, 11])
    plain = ridge.fit(features, labels, prior)
    copied = ridge.fit(rows_of(features, rows), labels[rows], prior[rows])
    torch.testing.assert_close(copied.head(features, prior), plain.head(features, prior), atol=0.02, rtol=0)
    assert copied.cross_validation.accuracy() == plain.cross_validation.accuracy()


def test_wrong_labels_are_found():
    features, labels, _ = Task(noise=1.5).draw(16)
    labels[[3, 40]] = torch.tensor([4, 1])
    validation = ridge.fit(features, labels).cross_validation
    assert sorted(validation.rows[validation.mislabelled()].tolist()) == [3, 40]


@pytest.mark.parametrize("shots", [4, 40, 400])
def test_other_images_are_unknown_and_own_ones_are_not(shots, monkeypatch):
    monkeypatch.setattr(unknown, "PROTOTYPES", 20)
    task = Task()
    head = ridge.fit(*task.draw(shots)).head
    assert len(head.prototypes) <= 20
    assert head.unknown(task.draw(200)[0]).float().mean() < 0.05
    assert head.unknown(Task(seed=1).draw(40)[0]).float().mean() > 0.95


def test_a_pile_helps():
    task = Task(noise=2.5)
    features, labels, _ = task.draw(2)
    test, test_labels, _ = task.draw(200)
    plain = ridge.fit(features, labels)
    trained = ridge.fit(features, labels, pile=task.draw(40)[0])
    assert accuracy(trained.head, test, test_labels) > accuracy(plain.head, test, test_labels) + 0.03
    assert trained.cross_validation.accuracy() == plain.cross_validation.accuracy()


@pytest.mark.parametrize("counts", [[200, 20, 5, 2, 1], [300, 0, 0, 0, 0], [0] * 5])
def test_a_lopsided_pile_with_junk_does_no_harm(counts):
    task = Task(noise=2.5)
    features, labels, prior = task.draw(4)
    test = task.draw(400)
    own, _, own_prior = task.draw(counts)
    junk, _, junk_prior = Task(seed=1).draw(20)
    pile, pile_prior = concatenated(junk, own), torch.cat([junk_prior, own_prior])
    trained = ridge.fit(features, labels, prior, pile=pile, pile_prior=pile_prior)
    assert trained.pile_used <= sum(counts)
    assert accuracy(trained.head, *test) >= accuracy(ridge.fit(features, labels, prior).head, *test) - 0.01


def test_doubtful_images_are_worth_labelling_but_not_their_copies_or_junk():
    task = Task(noise=1.5)
    head = ridge.fit(*task.draw(8)[:2]).head
    task.noise = 0.7
    clear = task.draw(2)[0]
    between = [[(part[[0, 0, 4]] + part[[2, 2, 6]]) / 2 for part in tower] for tower in clear]
    assert not head.unknown(between).any()
    pile = concatenated(clear, between, Task(seed=1).draw(1)[0])
    best, second = head(pile).softmax(1).topk(2).values.T
    order = ridge.worth_labelling(best - second, head.unknown(pile), ridge.inputs.unit_finals(pile)).tolist()
    assert sorted(order) == list(range(18))
    assert set(order[:2]) in ({10, 12}, {11, 12})
    assert set(order[-5:]) == set(range(13, 18))


def test_the_head_is_saved_whole_and_scores_any_classes():
    task = Task()
    head = ridge.fit(*task.draw(3)).head
    features, _, prior = task.draw(2)
    loaded = ridge.Head(safetensors.torch.load(safetensors.torch.save(head.state_dict())))
    assert loaded(features, prior, classes=[3, 0]).equal(head(features, prior)[:, [3, 0]])
    assert loaded.familiarity(features).equal(head.familiarity(features))
    on_meta = [[part.to("meta") for part in tower] for tower in features]
    assert loaded.to("meta")(on_meta, prior.to("meta")).shape == (10, 5)


def test_scoring_exports_to_onnx():
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")

    class Scorer(torch.nn.Module):
        def __init__(self, head):
            super().__init__()
            self.head = head

        def forward(self, final, shallow, deep, other, prior):
            features = [[final, shallow, deep], [other]]
            return self.head(features, prior, [4, 1]), self.head.unknown(features)

    def arguments(features, _, prior):
        return (*(part.contiguous() for tower in features for part in tower), prior)

    task = Task()
    scorer = Scorer(ridge.fit(*task.draw(3)).head).eval()
    batch = [{0: torch.export.Dim.DYNAMIC}] * 5
    program = torch.onnx.export(scorer, arguments(*task.draw(1)), dynamic_shapes=batch, verbose=False)
    session = runtime.InferenceSession(program.model_proto.SerializeToString())
    values = [torch.cat(pair) for pair in zip(arguments(*task.draw(2)), arguments(*Task(seed=1).draw(1)))]
    logits, flags = session.run(None, {slot.name: value.numpy() for slot, value in zip(session.get_inputs(), values)})
    np.testing.assert_allclose(logits, scorer(*values)[0], atol=1e-4)
    assert flags.tolist() == [False] * 10 + [True] * 5


def test_bad_input_is_refused():
    features, labels, prior = Task().draw(3)
    head = ridge.fit(features, labels, prior).head
    refusals = {
        "every class": lambda: ridge.fit(features, 2 * labels),
        "labels of shape": lambda: ridge.fit(features, labels[1:]),
        "no labelled images": lambda: ridge.fit(rows_of(features, slice(0)), labels[:0]),
        "not finite": lambda: ridge.fit([[features[0][0] / 0]], labels),
        "5 columns": lambda: ridge.fit(features, labels, prior[:, :3]),
        "a row an image": lambda: ridge.fit(features, labels, prior.repeat(2, 1)),
        "or neither": lambda: ridge.fit(features, labels, prior, pile=features),
        "same towers": lambda: ridge.fit(features, labels, pile=features[:1]),
        "needs the prior": lambda: head(features),
        "widths": lambda: head(features[::-1], prior),
        "damaged": lambda: ridge.Head({}),
    }
    for message, call in refusals.items():
        with pytest.raises(UserError, match=message):
            call()
