import fitted
import plain
import torch
from fitted import CLASSES, IMAGES

import atprompt
from atprompt.trainers.blend import discriminant

photos, model = fitted.photos, fitted.model  # fixtures


def test_the_discriminant_is_the_gaussian_posterior():
    torch.manual_seed(0)
    labels = torch.arange(3).repeat(9)
    features = torch.randn(27, 6) + labels[:, None] / 2
    means = torch.stack([features[labels == c].mean(0) for c in range(3)])
    covariance = (features - means[labels]).T.cov(correction=0)
    shrunk = covariance + covariance.trace() / 26 * torch.eye(6)
    theirs = torch.distributions.MultivariateNormal(means, shrunk).log_prob(features[:, None])
    theirs += (shrunk.inverse() @ covariance).trace() / 2 / (shots := torch.tensor([9, 3, 1]))
    ours = torch.nn.functional.linear(features, *discriminant(features, labels, shots))
    torch.testing.assert_close(ours.log_softmax(1), theirs.log_softmax(1), atol=1e-4, rtol=0)


def test_the_default_leaves_unseen_classes_to_zero_shot_clip(model, mini, photos):
    classifier, zero_shot = (
        atprompt.load(model, "fp32"),
        atprompt.fit(photos, backbone=mini, trainer="ZeroshotCLIP", precision="fp32"),
    )
    unseen, mixed = ["lynx", "tabby cat"], ["lynx", CLASSES[2], "tabby cat", CLASSES[0]]
    assert plain.gap(classifier.logits(IMAGES, unseen), zero_shot.logits(IMAGES, unseen)) < 1e-6
    together = classifier.logits(IMAGES, mixed)
    for group in ([0, 2], [1, 3]):  # mixing changes no ranking within a group
        alone = classifier.logits(IMAGES, [mixed[i] for i in group])
        torch.testing.assert_close(together[:, group].softmax(1), alone.softmax(1), atol=1e-4, rtol=0)
