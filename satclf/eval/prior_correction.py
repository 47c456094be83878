"""The true class probabilities behind a model's, which balancing and label smoothing distort."""

from dataclasses import dataclass

import numpy as np
import scipy.optimize
import scipy.special

from satclf.tasks import compute_logits

BIAS_PENALTY = 5.0  # It holds a class with few validation chips near the bias that the class counts imply.
SMOOTHING = 0.3  # In chips. It keeps the scale finite when every prediction is correct.


@dataclass(frozen=True)
class PriorCorrection:
    """`softmax(scale * log(probabilities) + biases)` is the posterior where the classes have the shares `prior`."""

    scale: float
    biases: np.ndarray
    prior: np.ndarray

    @classmethod
    def fit(
        cls, probabilities: np.ndarray, labels: np.ndarray, offsets: np.ndarray, train_counts: np.ndarray
    ) -> PriorCorrection:
        """Fit bias-corrected temperature scaling on validation chips. `offsets` were added to the model's logits."""
        chip_count, class_count = probabilities.shape
        logits, smoothing = compute_logits(probabilities) - offsets, SMOOTHING / (chip_count + 2)
        targets = np.where(np.arange(class_count) == labels[:, None], 1 - smoothing, smoothing / (class_count - 1))
        prior_shift = np.log(np.bincount(labels, minlength=class_count) + 0.5) - np.log(train_counts + 0.5)

        def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            scale, biases = parameters[0], parameters[1:]
            log_posteriors = scipy.special.log_softmax(scale * logits + prior_shift + biases, axis=1)
            errors = np.exp(log_posteriors) - targets
            gradient = np.r_[(errors * logits).sum(), errors.sum(axis=0) + BIAS_PENALTY * biases]
            return -(targets * log_posteriors).sum() + BIAS_PENALTY * (biases @ biases) / 2, gradient

        bounds = [(0.05, 20), *[(None, None)] * class_count]
        scale, *biases = scipy.optimize.minimize(
            compute_loss, np.r_[1, np.zeros(class_count)], jac=True, bounds=bounds
        ).x
        prior = scipy.special.softmax(scale * logits + prior_shift + biases, axis=1).mean(axis=0)
        return cls(float(scale), prior_shift + biases - scale * offsets, np.maximum(prior, 0.5 / (chip_count + 1)))

    def apply(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(scipy.special.softmax(self.scale * compute_logits(probabilities) + self.biases, axis=1))

    def find_confidence(self, posterior: float) -> np.ndarray:
        """Return, per class, the confidence that corrects to `posterior` against a typical other class."""
        other_biases = (self.prior @ self.biases - self.prior * self.biases) / (self.prior.sum() - self.prior)
        return np.asarray(
            scipy.special.expit((scipy.special.logit(posterior) - self.biases + other_biases) / self.scale)
        )
