"""Whole runs on real models reach the quality that the manual reports."""

import pytest

import unmix
from unmix.studies.demo import demo_text

pytestmark = pytest.mark.findings


def test_pythia_reaches_the_reference_quality(data, real_model, tmp_path):
    found = unmix.run(
        real_model("EleutherAI/pythia-70m"),
        data / "corpus/train.jsonl.gz",
        heldout=data / "corpus/heldout.jsonl.gz",
        out=tmp_path,
        site="resid_pre.3",
        width=4096,
        l0=32,
        tokens="3M",
    )
    assert found.fvu <= 0.17 and found.training.heldout.outliers > 0
    # Other hardware rounds differently and so draws other questions, which moves this by ±0.025.
    assert found.scores["sort_random"].n == 1000 and found.scores["sort_random"].high >= 0.8
    assert found.evaluation.gain["sort_random"].low > 0.08


def test_the_local_judge_on_calibration_questions(data):
    from judge import accuracies

    found = accuracies(data / "judge/questions.jsonl.gz")
    assert found["sort-random", "3m_tokens"].value >= 0.84
    assert found["contrastive", "3m_tokens"].value >= 0.65
    assert found["sort-random", "untrained"].high < found["sort-random", "3m_tokens"].low


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_other_real_models(real_model, tmp_path, name):
    options = {"site": "resid_pre.2", "width": 1024, "tokens": "100k", "questions": 100}
    found = unmix.run(real_model(name), demo_text(), out=tmp_path, **options)
    ours, random = found.training.heldout, found.training.heldout_baseline
    assert ours.fvu.high < random.fvu.low and ours.loss.increase.high < random.loss.increase.low
    assert found.scores["sort_random"].low > 0.5
    assert unmix.features(tmp_path, "The war ended in 1865.").features
