"""The probability that a candidate is relevant, fitted to a few verdicts."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, softmax
from scipy.stats import multivariate_t

PRIOR_STDS = {"intercept": 3.0, "feature": 1.0, "judge": 1.0, "group": 1.0}
PRIOR_ERROR_LOGIT, ERROR_LOGIT_BOUNDS = -3.0, (-8, -1)  # of the judge's error rate: about 5%, and at most 27%
PRIOR_RANK_SLOPE = -2.0  # before any verdict, the odds fall with the square of the rank
PROPOSAL_SAMPLE_COUNT = 4000


@dataclass(frozen=True)
class RelevanceModel:
    """Bayesian logistic regression with label noise from the judge.

    The first feature is log(rank / count estimated without verdicts), so that estimate holds while verdicts are few.
    """

    weights: np.ndarray  # the intercept, one weight per feature, and the logit of the judge's error rate
    posterior_samples: np.ndarray  # [samples, weights]

    @classmethod
    def fit(cls, features: np.ndarray, verdicts: np.ndarray) -> "RelevanceModel":
        """Fit the model to boolean `verdicts` with `features` [verdicts, features]."""
        feature_count = features.shape[1]
        prior = np.array([0, PRIOR_RANK_SLOPE, *[0] * (feature_count - 1), PRIOR_ERROR_LOGIT])
        stds = np.array([PRIOR_STDS["intercept"], *[PRIOR_STDS["feature"]] * feature_count, PRIOR_STDS["judge"]])
        inputs = np.column_stack([np.ones(len(features)), features])

        def predict_verdicts(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Return the probability that each verdict is positive, and its Jacobian [verdicts, weights]."""
            relevance, error = expit(inputs @ weights[:-1]), expit(weights[-1])
            by_weights = inputs * ((1 - 2 * error) * relevance * (1 - relevance))[:, None]
            by_error = (1 - 2 * relevance) * error * (1 - error)
            return error + (1 - 2 * error) * relevance, np.column_stack([by_weights, by_error])

        def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
            predictions, jacobian = predict_verdicts(weights)
            likelihood, z_scores = np.where(verdicts, predictions, 1 - predictions), (weights - prior) / stds
            gradient = np.where(verdicts, -1, 1) / likelihood @ jacobian + z_scores / stds
            return z_scores @ z_scores / 2 - np.log(likelihood).sum(), gradient

        bounds = [(None, None)] * (feature_count + 1) + [ERROR_LOGIT_BOUNDS]
        # Label noise makes the loss non-convex, so the optimizer also starts from a model that ignores the rank.
        starts = prior, np.r_[np.zeros(feature_count + 1), PRIOR_ERROR_LOGIT]
        fits = [minimize(compute_loss, start, jac=True, bounds=bounds) for start in starts]
        weights = min(fits, key=lambda fit: fit.fun).x
        predictions, jacobian = predict_verdicts(weights)
        information = jacobian.T @ (jacobian / (predictions * (1 - predictions))[:, None]) + np.diag(stds**-2)
        # Nearly unanimous verdicts skew the posterior, so it is importance-resampled from a heavy-tailed proposal.
        proposal = multivariate_t(weights, np.linalg.inv(information), df=4, seed=0)
        samples = proposal.rvs(PROPOSAL_SAMPLE_COUNT)
        log_likelihood = _compute_log_likelihood(samples, features, verdicts)
        importance = softmax(log_likelihood - (((samples - prior) / stds) ** 2).sum(1) / 2 - proposal.logpdf(samples))
        return cls(weights, np.random.default_rng(0).choice(samples, PROPOSAL_SAMPLE_COUNT // 4, p=importance))

    def predict_probabilities(self, features: np.ndarray) -> np.ndarray:
        return expit(self.weights[0] + features @ self.weights[1:-1])

    def estimate_group_rate(
        self, features: np.ndarray, judged_features: np.ndarray, verdicts: np.ndarray
    ) -> tuple[float, float, float]:
        """Return the relevant fraction of a group with `features` [candidates, features], and its 95% interval.

        A global fit may be biased for one group, so a logit shift is fitted to its `verdicts` and `judged_features`.
        """
        samples, shifts = self.posterior_samples, np.linspace(-3, 3, 25)
        shifted = np.stack([_compute_log_likelihood(samples, judged_features, verdicts, shift) for shift in shifts])
        log_prior = -((shifts[:, None] / PRIOR_STDS["group"]) ** 2) / 2  # [shifts, 1]
        importance = softmax(shifted - _compute_log_likelihood(samples, judged_features, verdicts) + log_prior).ravel()
        logits = _compute_logits(samples, features)
        rates = np.concatenate([expit(logits + shift).mean(1) for shift in shifts])
        low, median, high = np.quantile(rates, [0.025, 0.5, 0.975], weights=importance, method="inverted_cdf")
        return float(median), float(low), float(high)


def _compute_logits(samples: np.ndarray, features: np.ndarray) -> np.ndarray:
    return samples[:, :1] + samples[:, 1:-1] @ features.T  # [samples, candidates]


def _compute_log_likelihood(
    samples: np.ndarray, features: np.ndarray, verdicts: np.ndarray, shift: float = 0.0
) -> np.ndarray:
    error = expit(samples[:, -1:].clip(*ERROR_LOGIT_BOUNDS))
    predictions = error + (1 - 2 * error) * expit(_compute_logits(samples, features) + shift)
    return np.log(np.where(verdicts, predictions, 1 - predictions)).sum(1)
