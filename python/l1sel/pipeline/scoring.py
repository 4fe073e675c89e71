"""A single candidate's features and per-observation records on a sample, outside the race."""

import torch
from torch import Tensor

from l1sel.data.sample import Sample
from l1sel.models.errors import CandidateError
from l1sel.refit.losses import Heads, ProblemBatch
from l1sel.reporting.metrics import compute_metrics
from l1sel.reporting.records import Metrics
from l1sel.selection.job import Job
from l1sel.sources.base import Candidate
from l1sel.utils.arrays import are_slices_finite, get_working_dtype


def extract_features(candidate: Candidate, sample: Sample) -> Tensor:
    """Return the (1, observations, width) features. Raise CandidateError if any is not finite."""
    parts = [
        candidate.compute_features(sample.get_block(*piece))
        for piece in sample.split_range(0, len(sample))
    ]
    features = torch.cat(parts).to(sample.y.device, get_working_dtype(parts[0].dtype))[None]
    if not are_slices_finite(features)[0]:
        raise CandidateError("the model gives NaN or infinite values on some rows")
    return features


def score_head(
    job: Job, problems: ProblemBatch, head: Heads, sample: Sample, features: Tensor
) -> Tensor:
    """Return the records (see data/losses.py) of `head`, which has the layer's own shape."""
    heads = job.strategy.to_solver_form(head.at((None, None)))
    given_y = sample.raw_y if sample.task.loss else None
    return problems.measure_heads(
        sample.task, features, heads, sample.y, given_y, with_predictions=True
    )[0, 0]


def evaluate_original(job: Job, candidate: Candidate, sample: Sample) -> Metrics:
    """Return the metrics of `candidate` on `sample`, with its original head."""
    features, metadata = extract_features(candidate, sample), candidate.metadata
    if candidate.original_head is None:  # without a head, the features are the records
        return compute_metrics(sample, features[0].T, metadata)
    head = Heads(*candidate.original_head)
    problems = job.strategy.build_problems([candidate], [metadata], features, head.at(None))
    return compute_metrics(sample, score_head(job, problems, head, sample, features), metadata)
